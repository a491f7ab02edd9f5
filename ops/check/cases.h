// Seeded inputs for all four kernels, and a way to run them on any device.
#pragma once

#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "accumulate_knn/problem.h"
#include "select_knn/problem.h"

namespace weightsvc::check {

enum class Cloud { kUniform, kClustered, kLattice, kIdentical, kLine, kFarFromZero };

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

struct Recipe {
  std::string name;
  std::vector<int64_t> event_sizes;
  int64_t dims, k, width;
  Cloud cloud = Cloud::kUniform;
  double max_radius = kNoLimit;
  bool directed = false;
  bool mean_and_max = true;
  std::vector<int64_t> query_counts = {};  // for each event; with none, the points are the queries
};

template <typename T>
struct Inputs {
  explicit Inputs(const Recipe& recipe) : recipe(recipe) {
    for (const int64_t size : recipe.event_sizes) row_splits.push_back(points += size);
    for (const int64_t count : recipe.query_counts) query_splits.push_back(query_splits.back() + count);
    rows = has_queries() ? query_splits.back() : points;
    const std::vector<T> centres = uniform(kClusters * recipe.dims);
    for (int64_t row = 0; row < points + query_splits.back(); ++row) {
      const int64_t cluster = random() % kClusters;
      const T along = uniform(1)[0];
      for (int64_t axis = 0; axis < recipe.dims; ++axis) {
        (row < points ? coords : queries)
            .push_back(coordinate(centres[cluster * recipe.dims + axis], along * (axis + 1)));
      }
      if (recipe.directed && row < points) direction.push_back(static_cast<int32_t>(random() % 5) - 1);
    }
    weights = uniform(rows * recipe.k);
    features = uniform(points * recipe.width);
    grad_out = uniform(rows * out_width());
    if (recipe.cloud == Cloud::kLattice) {  // ties for the max, too
      for (T& weight : weights) weight = std::round(2 * weight);
      for (T& feature : features) feature = std::round(2 * feature);
    }
  }

  bool has_queries() const { return !recipe.query_counts.empty(); }
  int64_t events() const { return row_splits.size() - 1; }
  int64_t out_width() const { return recipe.mean_and_max ? 2 * recipe.width : recipe.width; }

  Recipe recipe;
  int64_t points = 0, rows;
  std::vector<int64_t> row_splits{0}, query_splits{0};
  std::vector<int32_t> direction;
  std::vector<T> coords, queries, weights, features, grad_out;

 private:
  static constexpr int kClusters = 20;

  std::vector<T> uniform(int64_t count) {
    std::vector<T> values(count);
    for (T& value : values) value = std::uniform_real_distribution<T>(-1, 1)(random);
    return values;
  }

  T coordinate(T centre, T on_line) {
    const T noise = std::uniform_real_distribution<T>(-1, 1)(random);
    switch (recipe.cloud) {
      case Cloud::kClustered:
        return centre + noise * noise * noise / 20;
      case Cloud::kLattice:
        return std::round(3 * noise);
      case Cloud::kIdentical:
        return 1;
      case Cloud::kLine:
        return on_line;
      case Cloud::kFarFromZero:
        return noise + 1 / (1000 * std::numeric_limits<T>::epsilon());
      default:
        return noise;
    }
  }

  std::mt19937_64 random{0};
};

// The four problems of one recipe, each fed by those before it, in a device's `Memory`.
template <typename T, typename Index, typename Memory>
struct Pipeline {
  explicit Pipeline(const Inputs<T>& in) {
    const int64_t points = in.points, rows = in.rows, dims = in.recipe.dims, k = in.recipe.k,
                  width = in.recipe.width;
    const bool with_max = in.recipe.mean_and_max;
    const auto radius = static_cast<T>(in.recipe.max_radius);
    const T* weights = memory.put(in.weights);
    select = {points,
              dims,
              in.events(),
              k,
              radius * radius,
              memory.put(in.coords),
              in.row_splits.data(),
              in.recipe.directed ? memory.put(in.direction) : nullptr,
              blank<int32_t>(rows * k),
              blank<T>(rows * k)};
    select_grad = {points, dims, k, weights, select.coords, select.indices, blank<T>(points * dims)};
    if (in.has_queries()) {
      select.queries = {rows, memory.put(in.queries), in.query_splits.data()};
      select_grad.has_queries = true;
      select_grad.rows = rows;
      select_grad.queries = select.queries.coords;
      select_grad.grad_queries = blank<T>(rows * dims);
    }
    accumulate = {rows,
                  points,
                  k,
                  width,
                  with_max,
                  weights,
                  memory.put(in.features),
                  nullptr,
                  blank<T>(rows * in.out_width()),
                  blank<int32_t>(with_max ? rows * width : 0)};
    accumulate_grad = {rows,
                       points,
                       k,
                       width,
                       with_max,
                       memory.put(in.grad_out),
                       weights,
                       accumulate.features,
                       nullptr,
                       accumulate.max_columns,
                       blank<T>(rows * k),
                       blank<T>(points * width)};
  }

  template <typename Device>
  void run() {
    const Device device([this](size_t bytes) { return memory.allocate(bytes); });
    device.run(select);
    device.run(select_grad);
    const std::vector<int32_t> found = memory.get(select.indices, select_grad.rows * select.k);
    accumulate.indices = accumulate_grad.indices = memory.put(std::vector<Index>(found.begin(), found.end()));
    device.run(accumulate);
    device.run(accumulate_grad);
  }

  template <typename Item>
  Item* blank(int64_t count) {
    return memory.put(std::vector<Item>(count, 123456));
  }

  Memory memory;
  SelectKnn<T> select;
  SelectKnnGrad<T> select_grad{};
  AccumulateKnn<T, Index> accumulate;
  AccumulateKnnGrad<T, Index> accumulate_grad;
};

// Sizes lie on both sides of every limit of a leaf, a branch, a vector, a heap and a walk.
inline std::vector<Recipe> recipes_for_each_path() {
  return {
      {"no events", {}, 3, 4, 5},
      {"empty events", {0, 0}, 3, 4, 5},
      {"k of 1", {70, 2100}, 2, 1, 1},
      {"no features", {40}, 2, 3, 0},
      {"ragged", {1, 0, 2, 31, 32, 33, 63, 64, 65, 500, 0}, 4, 40, 67},
      {"around the CPU's table of pairs", {1, 256, 257, 700}, 16, 45, 3},
      {"a table, with ties and a radius", {30, 200, 400}, 12, 20, 3, Cloud::kLattice, 7},
      {"a table, long rows", {100, 250}, 8, 120, 3, Cloud::kIdentical},
      {"wide points on a line", {400}, 16, 9, 3, Cloud::kLine},
      {"around a branch", {1024, 1025, 10, 2048, 3100}, 3, 16, 16, Cloud::kClustered},
      {"one full walk, in float", {150, 600}, 3, 513, 3},
      {"several walks, with ties", {256, 257, 700}, 3, 514, 3, Cloud::kLattice},
      {"long rows", {150, 2100}, 3, 200, 3},
      {"rows longer than the event", {5, 1100}, 2, 1200, 2},
      {"identical", {300, 2500}, 3, 20, 8, Cloud::kIdentical},
      {"line", {300, 2500}, 3, 20, 8, Cloud::kLine},
      {"lattice", {300, 2500}, 3, 30, 33, Cloud::kLattice},
      {"lattice, radius, directions", {1, 3, 300, 2500}, 3, 30, 9, Cloud::kLattice, 1, true},
      {"radius of 0", {300, 2100}, 2, 12, 4, Cloud::kLattice, 0},
      {"directions, mean alone", {300, 2500}, 5, 12, 70, Cloud::kUniform, kNoLimit, true, false},
      {"far from zero", {300, 2500}, 2, 12, 4, Cloud::kFarFromZero},
      {"one dimension", {300, 2500}, 1, 9, 130},
      {"20 dimensions", {300, 2100}, 20, 9, 7},
      {"larger than the cache", {2500}, 3, 9, 250},
      {"very wide points", {40, 70}, 2100, 5, 3},
      {"queries",
       {0, 5, 300, 2500, 2100},
       3,
       9,
       20,
       Cloud::kUniform,
       kNoLimit,
       false,
       true,
       {3, 70, 0, 130, 0}},
      {"queries, ties, directions", {300, 2500}, 3, 20, 5, Cloud::kLattice, 1, true, true, {500, 65}},
      {"queries, three levels", {40, 33000}, 3, 40, 3, Cloud::kClustered, kNoLimit, false, true, {7, 70}},
      {"queries, long rows", {150, 2100}, 9, 200, 3, Cloud::kUniform, kNoLimit, false, false, {10, 70}},
      {"queries, very wide points", {0, 40}, 2100, 1, 3, Cloud::kUniform, kNoLimit, false, true, {2, 3}},
      {"queries, no points", {0}, 2, 3, 4, Cloud::kUniform, kNoLimit, false, true, {5}},
      {"no queries", {50}, 2, 3, 4, Cloud::kUniform, kNoLimit, false, true, {0}},
  };
}

inline std::vector<Recipe> random_recipes() {
  std::vector<Recipe> recipes;
  std::mt19937 random(0);
  const auto up_to = [&](int highest) { return static_cast<int64_t>(random() % (highest + 1)); };
  for (int i = 0; i < 24; ++i) {
    recipes.push_back({"random " + std::to_string(i),
                       {up_to(100), up_to(i % 4 ? 400 : 4000), up_to(3)},
                       1 + up_to(9),
                       1 + up_to(90),
                       up_to(40),
                       static_cast<Cloud>(up_to(5)),
                       up_to(2) ? kNoLimit : 0.5 * up_to(3),
                       up_to(2) == 0,
                       up_to(3) != 0});
    if (i % 3 == 0) recipes.back().query_counts = {up_to(100), up_to(400), up_to(3)};
  }
  return recipes;
}

}  // namespace weightsvc::check
