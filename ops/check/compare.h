// Compares one device's results with another's, and checks what it refuses.
#pragma once

#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "check/cases.h"

namespace weightsvc::check {

struct HostMemory {
  void* allocate(size_t bytes) { return blocks.emplace_back(new char[bytes]).get(); }

  template <typename T>
  T* put(const std::vector<T>& values) {
    T* copy = static_cast<T*>(allocate(values.size() * sizeof(T)));
    std::copy(values.begin(), values.end(), copy);
    return copy;
  }

  template <typename T>
  std::vector<T> get(const T* values, int64_t count) const {
    return {values, values + count};
  }

  std::vector<std::unique_ptr<char[]>> blocks;
};

struct Output {
  const char* name;
  std::vector<double> values;
  double tolerance;  // relative to the largest value
};

template <typename Device, typename Memory, typename Index, typename T>
std::vector<Output> outputs_of(const Inputs<T>& in) {
  Pipeline<T, Index, Memory> pipeline(in);
  pipeline.template run<Device>();
  const double rounding = 200 * std::numeric_limits<T>::epsilon();
  const auto output = [&](const char* name, const auto* values, int64_t count, double tolerance) {
    const auto copy = pipeline.memory.get(values, count);
    return Output{name, {copy.begin(), copy.end()}, tolerance};
  };
  const int64_t edges = in.rows * in.recipe.k, dims = in.recipe.dims, width = in.recipe.width;
  return {
      output("indices", pipeline.select.indices, edges, 0),
      output("distsq", pipeline.select.distsq, edges, 0),
      output("grad_coords", pipeline.select_grad.grad_coords, in.points * dims, rounding),
      output("grad_queries", pipeline.select_grad.grad_queries, in.rows * dims, rounding),
      output("out", pipeline.accumulate.out, in.rows * in.out_width(), rounding),
      output("max_columns", pipeline.accumulate.max_columns, in.recipe.mean_and_max ? in.rows * width : 0, 0),
      output("grad_weights", pipeline.accumulate_grad.grad_weights, edges, rounding),
      output("grad_features", pipeline.accumulate_grad.grad_features, in.points * width, rounding)};
}

class Verdict {
 public:
  void compare(const std::string& what, const std::vector<Output>& seen,
               const std::vector<Output>& expected) {
    for (size_t i = 0; i < seen.size(); ++i) {
      const std::vector<double>&a = seen[i].values, &b = expected[i].values;
      if (!count(a.size() == b.size())) {
        std::printf("FAILED %s: %s has %zu values, not %zu\n", what.c_str(), seen[i].name, a.size(),
                    b.size());
        continue;
      }
      double scale = 1;
      for (const double value : b) scale = std::max(scale, std::abs(value));
      const auto [x, y] = std::mismatch(a.begin(), a.end(), b.begin(), [&](double x, double y) {
        return std::abs(x - y) <= seen[i].tolerance * scale;
      });
      if (count(x == a.end())) continue;
      std::printf("FAILED %s: %s[%td] is %.17g, not %.17g\n", what.c_str(), seen[i].name, x - a.begin(), *x,
                  *y);
    }
  }

  template <typename Device, typename Memory>
  void check_refusals() {
    Inputs<float> good({"", {30, 2100}, 3, 4, 5});
    Inputs<float> in = good;
    in.coords[2000 * 3 + 1] = in.coords[2001 * 3] = std::numeric_limits<float>::quiet_NaN();
    expect_refusal("coords[2000, 1] is nan", [&] { outputs_of<Device, Memory, int32_t>(in); });
    in.coords[4] = -std::numeric_limits<float>::infinity();
    expect_refusal("coords[1, 1] is -inf", [&] { outputs_of<Device, Memory, int32_t>(in); });
    in = good;
    in.row_splits[1] = in.points + 1;
    expect_refusal("row_splits must not decrease", [&] { outputs_of<Device, Memory, int32_t>(in); });

    Recipe with_queries = good.recipe;
    with_queries.query_counts = {2, 3};
    in = Inputs<float>(with_queries);
    in.queries[1] = std::numeric_limits<float>::infinity();
    expect_refusal("queries[0, 1] is inf", [&] { outputs_of<Device, Memory, int32_t>(in); });
    in.coords[9] = in.queries[1];
    expect_refusal("coords[3, 0] is inf", [&] { outputs_of<Device, Memory, int32_t>(in); });

    Pipeline<float, int32_t, Memory> pipeline(good);
    std::vector<int32_t> indices(good.points * 4, INT32_MIN);
    indices[4 * 1000 + 2] = indices.back() = static_cast<int32_t>(good.points);
    pipeline.select_grad.indices = pipeline.accumulate.indices = pipeline.accumulate_grad.indices =
        pipeline.memory.put(indices);
    const Device device([&](size_t bytes) { return pipeline.memory.allocate(bytes); });
    expect_refusal("indices[1000, 2] is 2130", [&] { device.run(pipeline.select_grad); });
    expect_refusal("indices[1000, 2] is 2130", [&] { device.run(pipeline.accumulate); });
    expect_refusal("indices[1000, 2] is 2130", [&] { device.run(pipeline.accumulate_grad); });
  }

  void expect(const std::string& what, bool holds) {
    if (!count(holds)) std::printf("FAILED: %s\n", what.c_str());
  }

  // Returns the program's exit status.
  int report() const {
    std::printf("%d checks passed, %d failed\n", passed_, failed_);
    return failed_ > 0 || passed_ == 0;
  }

 private:
  bool count(bool passed) {
    ++(passed ? passed_ : failed_);
    return passed;
  }

  template <typename Body>
  void expect_refusal(const char* words, Body body) {
    std::string message = "no error";
    try {
      body();
    } catch (const std::invalid_argument& error) {
      message = error.what();
    }
    if (!count(message.find(words) != message.npos))
      std::printf("FAILED: %s, not %s\n", message.c_str(), words);
  }

  int passed_ = 0, failed_ = 0;
};

}  // namespace weightsvc::check
