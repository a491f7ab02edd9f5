// sample_farthest, from a call's inputs to a device.
#pragma once

#include "runtime/call.h"
#include "sample_farthest/cpu.h"

namespace weightsvc::op {

template <typename T>
void check_events(const SampleFarthest<T>& problem) {
  check_row_splits(problem.sample_splits, problem.events, problem.sample_splits[problem.events],
                   "sample_splits");
  for (int64_t event = 0; event < problem.events; ++event) {
    const int64_t size = problem.row_splits[event + 1] - problem.row_splits[event];
    const int64_t count = problem.sample_splits[event + 1] - problem.sample_splits[event];
    const int64_t first = problem.first_picks[event];
    if (count > size)
      refuse("sample_splits must ask for at most the ", size, " points of event ", event, ", but asks for ",
             count);
    if (count > 0 && (first < 0 || first >= size)) {
      refuse("first_picks must lie among the ", size, " points of event ", event, ", but is ", first);
    }
  }
}

template <typename Device>
void sample_farthest(Call& call) {
  const Input coords = coordinates(call, 0);
  const Input row_splits = call.input(1, "row_splits", {kAny});
  const int64_t points = coords.dim(0), events = row_splits.dim(0) - 1;
  check_row_splits(row_splits.data<int64_t>(), events, points);
  const int64_t* sample_splits = call.input(2, "sample_splits", {events + 1}).data<int64_t>();
  const int64_t* first_picks = call.input(3, "first_picks", {events}).data<int64_t>();

  with_type_of<float, double>(coords, [&](auto real) {
    using T = decltype(real);
    SampleFarthest<T> problem{
        points,        coords.dim(1), events, coords.data<T>(), row_splits.data<int64_t>(),
        sample_splits, first_picks,   nullptr};
    check_events(problem);
    problem.picks = call.output<int64_t>(0, sample_splits[events]);
    call.device<Device>().run(problem);
  });
}

}  // namespace weightsvc::op
