// The functions of weightsvc.h. No exception leaves them.
#include <algorithm>
#include <string>

#include "bindings/c/ops.h"
#include "bindings/c/weightsvc.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/thread_pool.h"

using namespace weightsvc;

namespace {

thread_local std::string last_error;

// A Call whose arrays and allocator are those of a C caller.
class CallFromC final : public Call {
 public:
  explicit CallFromC(const weightsvc_call& call) : call_(call) {}

 private:
  Input unchecked_input(int index) override {
    if (index >= call_.input_count)
      refuse("The op takes more than the ", call_.input_count, " inputs that it got");
    const weightsvc_array& array = call_.inputs[index];
    if (array.rank < 0 || array.rank > WEIGHTSVC_MAX_RANK)
      refuse("Input ", index, " must have at most 2 axes, but has ", array.rank);
    return {array.data, static_cast<Type>(array.type), Shape(array.shape, array.shape + array.rank)};
  }

  void* allocate_output(int index, Type type, const Shape& shape) override {
    weightsvc_request request{index,
                              {nullptr, static_cast<int32_t>(type), static_cast<int32_t>(shape.size()), {}}};
    weightsvc_array& array = request.array;
    std::copy(shape.begin(), shape.end(), array.shape);
    call_.allocate(call_.context, &request);
    const bool is_empty = std::count(shape.begin(), shape.end(), 0) > 0;
    if (array.data == nullptr && !is_empty) throw std::bad_alloc();
    return array.data;
  }

  void* allocate_scratch(int64_t bytes) override {
    return allocate_output(WEIGHTSVC_SCRATCH, Type::kInt64, {bytes / 8 + 1});
  }

  std::optional<Stream> stream() const override { return call_.stream; }

  const weightsvc_call& call_;
};

}  // namespace

int32_t weightsvc_run(const char* op, const weightsvc_call* given) {
  try {
    CallFromC call(*given);
    if (given->device == WEIGHTSVC_CPU) {
      cpu::set_thread_limit(given->threads);
      cpu::borrow_team(given->run_on_team);
      c::run_on<cpu::Device>(op, call);
    } else {
      c::run_on_card(given->device, op, call);
    }
    return WEIGHTSVC_OK;
  } catch (const std::invalid_argument& error) {
    last_error = error.what();
    return WEIGHTSVC_BAD_ARGUMENT;
  } catch (const std::bad_alloc&) {
    last_error = "The kernel ran out of memory";
    return WEIGHTSVC_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = error.what();
    return WEIGHTSVC_FAILED;
  }
}

const char* weightsvc_last_error() { return last_error.c_str(); }

bool weightsvc_has_cuda() { return c::has_cuda(); }

const char* weightsvc_simd_level() { return cpu::name_of(cpu::simd_level()); }

bool weightsvc_cap_simd_level(const char* name) { return cpu::cap_simd_level(name); }
