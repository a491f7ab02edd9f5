// The ops of weightsvc.h, by name.
#pragma once

#include <string_view>

#include "accumulate_knn/op.h"
#include "condense/op.h"
#include "push_knn/op.h"
#include "radius_search/op.h"
#include "repulsion/op.h"
#include "sample_farthest/op.h"

namespace weightsvc::c {

template <typename Device>
void run_on(std::string_view name, Call& call) {
  const auto mean_and_max = [&](int index) { return call.scalar<int64_t>(index, "mean_and_max") != 0; };
  if (name == "select_knn") return op::select_knn<Device, false>(call);
  if (name == "query_knn") return op::select_knn<Device, true>(call);
  if (name == "select_knn_grad") return op::select_knn_grad<Device>(call);
  if (name == "query_knn_grad") return op::query_knn_grad<Device>(call);
  if (name == "accumulate_knn") return op::accumulate_knn<Device>(call, mean_and_max(3));
  if (name == "accumulate_knn_grad") return op::accumulate_knn_grad<Device>(call, mean_and_max(5));
  if (name == "push_knn") return op::push_knn<Device>(call);
  if (name == "repulsion") return op::repulsion<Device>(call);
  if (name == "knn_edges") return op::knn_edges<Device>(call);
  if (name == "radius_edges") return op::radius_edges<Device>(call);
  if (name == "sample_farthest") return op::sample_farthest<Device>(call);
  if (name == "condense" && std::is_same_v<Device, cpu::Device>) return op::condense(call);
  refuse("There is no op ", name, " for this device");
}

// card.cc defines these two for a real GPU, and check/emulated_card.cc for the emulator.
bool has_cuda();
void run_on_card(int card, std::string_view name, Call& call);

}  // namespace weightsvc::c
