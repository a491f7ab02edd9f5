#pragma once

#include "runtime/cpu/device.h"
#include "runtime/cpu/kd_tree.h"
#include "sample_farthest/problem.h"

namespace weightsvc::cpu {

template <typename T>
void solve(Device, const SampleFarthest<T>& problem);

// One event's sampling, with uninitialised memory for it.
template <typename T>
struct Sampling {
  KdTree<T> tree;
  const T* coords;      // [points, dims], of the whole batch
  T* distsq;            // [leaves, kLeafSize]: from each point to its nearest pick
  Remote<T>* remotest;  // [nodes]: the point below each node that would be picked first
  T* pick;              // [dims, kLeafSize]: the last pick, in the first slot
};

template <typename T>
struct SamplingLoops {
  template <Level>
  static SamplingLoops at();

  // Fills in the picks that follow picks[0].
  void (*sample)(const Sampling<T>& sampling, int64_t* picks, int64_t count);
};

}  // namespace weightsvc::cpu
