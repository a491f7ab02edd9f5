#pragma once

#include <vector>

#include "edge_list/problem.h"
#include "runtime/cpu/device.h"

namespace weightsvc::cpu {

void solve(Device, const ListNeighbours& problem);

// The neighbours of one query.
struct Neighbours {
  const int32_t* ids = nullptr;
  int64_t count = 0;
};

// Writes every one of the neighbours, so the caller has to apply `skips_own_index`.
void write_edges(const std::vector<Neighbours>& of_each_query, const EdgeList& out);

}  // namespace weightsvc::cpu
