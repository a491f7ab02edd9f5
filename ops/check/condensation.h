// The ops of object condensation, each beside its rule written as plainly as possible.
#pragma once

#include <numeric>

#include "check/compare.h"
#include "condense/cpu.h"
#include "local_group/cpu.h"
#include "push_knn/cpu.h"
#include "repulsion/cpu.h"

namespace weightsvc::check {

// These checks take every pair of points, and none of these kernels changes its ways beyond such sizes.
inline Recipe shrunk(Recipe recipe) {
  for (int64_t& size : recipe.event_sizes) size = std::min<int64_t>(size, 300 + size % 32);
  recipe.dims = std::min<int64_t>(recipe.dims, 20);
  recipe.query_counts.clear();
  return recipe;
}

// What the recipes lack: a graph with padding and repeats, labels, and scores with ties.
template <typename T>
struct Extras {
  explicit Extras(const Inputs<T>& in) {
    std::mt19937 random(0);
    for (int32_t row = 0; row < in.points; ++row) {
      labels.push_back(random() % 4);
      scores.push_back(random() % 64 / T{64});
      scales.push_back(random() % 4 / T{2});
      indices.push_back(row);
      for (int64_t column = 1; column < in.recipe.k; ++column)
        indices.push_back(random() % 4 ? random() % in.points : kPadding);
    }
  }

  std::vector<int32_t> labels, indices;
  std::vector<T> scores, scales;
};

template <typename T>
Output output_of(const char* name, const std::vector<T>& values) {
  return {name, {values.begin(), values.end()}, 200.0 * std::numeric_limits<T>::epsilon()};
}

template <typename T>
T distsq_between(const T* a, const T* b, int64_t dims) {
  T distsq = 0;
  for (int64_t axis = 0; axis < dims; ++axis) distsq += (a[axis] - b[axis]) * (a[axis] - b[axis]);
  return distsq;
}

template <typename T>
T distsq_between(const Inputs<T>& in, int64_t a, int64_t b) {
  const int64_t dims = in.recipe.dims;
  return distsq_between(&in.coords[a * dims], &in.coords[b * dims], dims);
}

// push_knn, and the repulsion of all points by each other.
template <typename Device, typename Memory, typename Index = int32_t, typename T>
std::vector<Output> parallel_outputs_of(const Inputs<T>& in) {
  const Extras<T> extras(in);
  const int64_t points = in.points, dims = in.recipe.dims, width = in.recipe.width;
  Memory memory;
  const Device device([&](size_t bytes) { return memory.allocate(bytes); });
  const auto blank = [&](int64_t count) { return memory.put(std::vector<T>(count, 123456)); };
  const PushKnn<T, Index> push{points,
                               in.recipe.k,
                               width,
                               memory.put(in.weights),
                               memory.put(in.features),
                               memory.put(std::vector<Index>(extras.indices.begin(), extras.indices.end())),
                               blank(points * width)};
  const LabelledPoints<T> all{points, memory.put(in.coords), memory.put(extras.labels), in.row_splits.data()};
  const Repulsion<T> repulsion{dims,          in.events(),         all, all, memory.put(extras.scores),
                               blank(points), blank(points * dims)};
  device.run(push);
  device.run(repulsion);
  return {output_of("pushed", memory.get(push.out, points * width)),
          output_of("potentials", memory.get(repulsion.potentials, points)),
          output_of("slopes", memory.get(repulsion.slopes, points * dims))};
}

template <typename T>
std::vector<Output> expected_parallel_outputs(const Inputs<T>& in) {
  const Extras<T> extras(in);
  const int64_t dims = in.recipe.dims, k = in.recipe.k, width = in.recipe.width;
  std::vector<double> pushed(in.points * width), potentials(in.points), slopes(in.points * dims);
  for (int64_t edge = 0; edge < in.points * k; ++edge) {
    for (int64_t feature = 0; feature < width && extras.indices[edge] >= 0; ++feature) {
      pushed[extras.indices[edge] * width + feature] +=
          in.weights[edge] * in.features[edge / k * width + feature];
    }
  }
  for (int64_t event = 0; event < in.events(); ++event) {
    for (int64_t a = in.row_splits[event]; a < in.row_splits[event + 1]; ++a) {
      for (int64_t b = in.row_splits[event]; b < in.row_splits[event + 1]; ++b) {
        const double distance = std::sqrt(double{distsq_between(in, a, b)});
        if (distance >= 1 || extras.labels[a] == extras.labels[b]) continue;
        potentials[a] += extras.scores[b] * (1 - distance);
        for (int64_t axis = 0; axis < dims && distance > 0; ++axis) {
          slopes[a * dims + axis] -=
              extras.scores[b] * (in.coords[a * dims + axis] - in.coords[b * dims + axis]) / distance;
        }
      }
    }
  }
  return {{"", pushed, 0}, {"", potentials, 0}, {"", slopes, 0}};
}

constexpr double kRadius = 0.5, kThreshold = 0.25;

// condense and local_group.
template <typename T>
std::vector<Output> sequential_outputs_of(const Inputs<T>& in) {
  const Extras<T> extras(in);
  const int64_t points = in.points;
  std::vector<int32_t> centres(points), members(points * in.recipe.k), seeds(points), groups(points),
      splits(in.row_splits.size());
  cpu::Device().run(Condense<T>{points, in.recipe.dims, in.events(), kRadius, kThreshold, in.coords.data(),
                                extras.scores.data(), extras.scales.data(), in.row_splits.data(),
                                centres.data()});
  cpu::Device().run(LocalGroup<T>{points, in.recipe.k, in.events(), kThreshold, extras.scores.data(),
                                  extras.indices.data(), in.row_splits.data(), members.data(), seeds.data(),
                                  groups.data(), splits.data()});
  return {output_of("centres", centres), output_of("groups", groups)};
}

template <typename T>
std::vector<Output> expected_sequential_outputs(const Inputs<T>& in) {
  const Extras<T> extras(in);
  std::vector<double> centres(in.points, kPadding), groups(in.points, kPadding);
  for (int64_t event = 0, count = 0; event < in.events(); ++event) {
    std::vector<int64_t> order(in.recipe.event_sizes[event]);
    std::iota(order.begin(), order.end(), in.row_splits[event]);
    std::stable_sort(order.begin(), order.end(),
                     [&](auto a, auto b) { return extras.scores[a] > extras.scores[b]; });
    for (const int64_t a : order) {
      if (centres[a] >= 0 || extras.scores[a] <= kThreshold) continue;
      const T reach = kRadius * extras.scales[a];
      for (const int64_t b : order) {
        if (centres[b] < 0 && distsq_between(in, a, b) <= reach * reach) centres[b] = a;
      }
    }
    for (const int64_t a : order) {
      if (groups[a] >= 0) continue;
      for (int64_t column = 0; column < (extras.scores[a] >= kThreshold ? in.recipe.k : 1); ++column) {
        const int32_t b = extras.indices[a * in.recipe.k + column];
        if (b >= 0 && groups[b] < 0) groups[b] = count;
      }
      ++count;
    }
  }
  return {{"", centres, 0}, {"", groups, 0}};
}

}  // namespace weightsvc::check
