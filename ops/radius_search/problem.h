#pragma once

#include "edge_list/problem.h"
#include "select_knn/problem.h"

namespace weightsvc {

// For each query, the points within `max_distsq` of it, by rising index. Of more than k, those of the lowest
// indices are kept. A query's own index, if it is skipped, does not count towards k.
template <typename T>
struct RadiusSearch {
  SelectKnn<T> search;  // with queries, and with neither directions nor outputs
  EdgeList out;
};

}  // namespace weightsvc
