// Checks the CPU kernels at every SIMD level, and the CUDA kernels on the emulator, against the oracle.
#include "accumulate_knn/cpu.h"
#include "check/clusters.h"
#include "check/compare.h"
#include "check/condensation.h"
#include "check/emulator.h"
#include "check/oracle.h"
#include "check/self_test.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/thread_pool.h"
#include "select_knn/cpu.h"

namespace weightsvc::check {
namespace {

template <typename T, typename Index>
void check_recipe(Verdict& verdict, const Recipe& recipe) {
  const Inputs<T> in(recipe);
  const auto expected = outputs_of<Oracle, HostMemory, Index>(in);
  const std::string what = recipe.name + (sizeof(T) == 4 ? ", float, " : ", double, ");
  EmulatedGpu::fences = EmulatedGpu::stream_waits = 0;
  verdict.compare(what + "emulated GPU", outputs_of<Emulator, HostMemory, Index>(in), expected);
  const Inputs<T> few(shrunk(recipe));
  const auto parallel = expected_parallel_outputs(few), sequential = expected_sequential_outputs(few);
  verdict.compare(what + "emulated GPU", parallel_outputs_of<Emulator, HostMemory>(few), parallel);
  constexpr int kOps = 6;
  verdict.expect(what + "two waits for each op", EmulatedGpu::fences + EmulatedGpu::stream_waits == 2 * kOps);

  const auto clusters = expected_cluster_outputs(in);
  int some_stream;
  EmulatedGpu::fences = 0;
  EmulatedGpu::work_on.clear();
  verdict.compare(what + "emulated GPU", cluster_outputs_of<Emulator, HostMemory>(in, &some_stream),
                  clusters);
  verdict.expect(what + "no fence on the caller's stream", EmulatedGpu::fences == 0);
  verdict.expect(what + "work on no other stream",
                 EmulatedGpu::work_on.size() == 1 && EmulatedGpu::work_on[&some_stream] > 0);

  for (const char* level : {"baseline", "avx2", "avx512"}) {
    cpu::cap_simd_level(level);
    if (std::string_view(level) != cpu::name_of(cpu::simd_level())) continue;
    verdict.compare(what + level, outputs_of<cpu::Device, HostMemory, Index>(in), expected);
    verdict.compare(what + level, parallel_outputs_of<cpu::Device, HostMemory>(few), parallel);
    verdict.compare(what + level, cluster_outputs_of<cpu::Device, HostMemory>(in), clusters);
    verdict.compare(what + level, sequential_outputs_of(few), sequential);
  }
}

}  // namespace
}  // namespace weightsvc::check

int main() {
  using namespace weightsvc;
  using namespace weightsvc::check;
  std::printf("SIMD levels up to %s, and the emulated GPU\n", cpu::name_of(cpu::simd_level()));
  cpu::set_thread_limit(3);
  Verdict verdict;
  const auto check_all = [&](const std::vector<Recipe>& recipes) {
    for (const Recipe& recipe : recipes) {
      check_recipe<float, int32_t>(verdict, recipe);
      check_recipe<double, int64_t>(verdict, recipe);
    }
  };
  check_all(recipes_for_each_path());
  check_all(random_recipes());
  verdict.check_refusals<cpu::Device, HostMemory>();
  verdict.check_refusals<Emulator, HostMemory>();
  verdict.compare("HGCalML's steps", outputs_of_steps<Emulator, HostMemory>(),
                  outputs_of_steps<cpu::Device, HostMemory>());
  return verdict.report();
}
