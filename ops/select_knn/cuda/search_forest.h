// select_knn for large events. A warp's queries share a leaf, so they take nearly the same path.
#pragma once

#include "select_knn/cuda/forest.h"
#include "select_knn/cuda/query.h"

namespace weightsvc::cuda {

template <typename T>
struct SearchForest {
  static constexpr int kThreads = kQueriesPerBlock;
  static constexpr int kMaxDepth = 32;

  Search<T> problem;
  Forest<T> forest;
  int64_t slots;

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    block.phase([&](int thread) {
      const int64_t slot = block.index * kThreads + thread;
      if (slot >= slots || forest.rows[slot] < 0) return;
      fill_row(forest.rows[slot], forest.trees[slot / kLeafSize].root, block.shared, thread);
    });
  }

  WEIGHTSVC_KERNEL void fill_row(int32_t row, Subtree root, char* shared, int thread) const {
    Query<T> query;
    query.start(problem, row, shared, thread);
    if (query.searches()) search(query, root);
    query.finish(problem);
  }

  struct Visit {
    Subtree subtree;
    Candidate<T> at_best;
  };

  WEIGHTSVC_KERNEL Visit plan_visit(const Query<T>& query, Subtree subtree) const {
    const int64_t node = subtree.node();
    return {subtree, {query.distsq_to_box(forest.lows(node), forest.highs(node)), forest.lowest_ids[node]}};
  }

  // Finding a leaf and scanning it are separate loops, so that a warp's threads scan at the same time.
  WEIGHTSVC_KERNEL void search(Query<T>& query, Subtree root) const {
    Visit pending[kMaxDepth];
    int depth = 0;
    pending[depth++] = plan_visit(query, root);
    while (true) {
      int64_t first_slot = -1;
      while (first_slot < 0 && depth > 0) {
        const Visit visit = pending[--depth];
        if (!query.wants(visit.at_best)) continue;
        if (visit.subtree.leaves == 1) {
          first_slot = visit.subtree.first_slot();
        } else {
          const Visit left = plan_visit(query, visit.subtree.left());
          const Visit right = plan_visit(query, visit.subtree.right());
          const bool left_first = left.at_best.beats(right.at_best);
          pending[depth++] = left_first ? right : left;
          pending[depth++] = left_first ? left : right;
        }
      }
      if (first_slot < 0) return;
      query.consider(forest.points + first_slot * forest.dims, forest.ids + first_slot, kLeafSize);
    }
  }
};

struct TreeJob {
  QueryRange queries;
  Subtree root;
};

// Queries that are not in the tree are taken in their own order.
template <typename T>
struct SearchForestForQueries : SearchForest<T> {
  const TreeJob* jobs;  // one for each block

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const TreeJob job = jobs[block.index];
    block.phase([&](int thread) {
      if (thread >= job.queries.end - job.queries.first) return;
      this->fill_row(job.queries.first + thread, job.root, block.shared, thread);
    });
  }
};

}  // namespace weightsvc::cuda
