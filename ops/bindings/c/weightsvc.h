// The C interface to the kernels. The library links to no framework, so one build serves every PyTorch.
// It is installed with the Python package, and changes with it.
//
// The ops take these inputs, in this order, and give these outputs. An input in brackets lies in host memory,
// whatever the device. Flags and integers without axes are int64, and other such numbers float64. Each op's
// problem.h has the shapes.
//
// clang-format off
//   select_knn           coords, [k], [row_splits], [max_radius], direction    -> indices, distsq
//   query_knn            the same, and then queries, [query_splits]            -> indices, distsq
//   select_knn_grad      grad_distsq, coords, indices                          -> grad_coords
//   query_knn_grad       grad_distsq, coords, queries, indices                 -> grad_coords, grad_queries
//   accumulate_knn       weights, features, indices, [mean_and_max]            -> out, max_columns
//   accumulate_knn_grad  grad_out, weights, features, indices, max_columns,
//                        [mean_and_max]                                        -> grad_weights, grad_features
//   push_knn             weights, features, indices                            -> out
//   repulsion            targets, target_labels, [target_splits], sources,
//                        source_labels, [source_splits], charges               -> potentials, slopes
//   condense             coords, beta, scale, row_splits, radius, min_beta     -> centres; on the CPU only
//   knn_edges            coords, [row_splits], queries, [query_splits], [k],
//                        [skips_own_index], [query_row]                        -> edges
//   radius_edges         the same, and then [radius]                           -> edges
//   sample_farthest      coords, [row_splits], [sample_splits], [first_picks]  -> picks
// clang-format on
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { WEIGHTSVC_FLOAT32, WEIGHTSVC_FLOAT64, WEIGHTSVC_INT32, WEIGHTSVC_INT64 };
enum { WEIGHTSVC_OK, WEIGHTSVC_BAD_ARGUMENT, WEIGHTSVC_OUT_OF_MEMORY, WEIGHTSVC_FAILED };
enum { WEIGHTSVC_MAX_RANK = 2, WEIGHTSVC_CPU = -1, WEIGHTSVC_SCRATCH = -1 };

// A dense array in row-major order.
typedef struct {
  void* data;
  int32_t type;
  int32_t rank;
  int64_t shape[WEIGHTSVC_MAX_RANK];
} weightsvc_array;

// The library's request for memory on the device.
typedef struct {
  // The number of an output, or WEIGHTSVC_SCRATCH for memory that may be used again, on the call's stream,
  // once the call has returned.
  int32_t output;
  // Its type and shape are given. The caller sets its `data`, aligned to 16 bytes, or leaves that null to
  // make the call fail.
  weightsvc_array array;
} weightsvc_request;

typedef struct {
  const weightsvc_array* inputs;
  int32_t input_count;
  // How many threads a kernel on the CPU may use. Zero means one for each CPU.
  int32_t threads;
  // The GOMP_parallel of the caller's OpenMP, whose threads are then used. With null, the library has its
  // own.
  void (*run_on_team)(void (*task)(void* data), void* data, unsigned threads, unsigned flags);
  // WEIGHTSVC_CPU, or the number of a CUDA card, which becomes the thread's current one.
  int32_t device;
  // On a card, the cudaStream_t for all of the work. The call waits for no other, and may return before the
  // work is done.
  void* stream;
  void (*allocate)(void* context, weightsvc_request* request);
  void* context;
} weightsvc_call;

// Checks the inputs and runs an op. Any number of threads may call it at once.
int32_t weightsvc_run(const char* op, const weightsvc_call* call);

// Why the calling thread's last weightsvc_run failed.
const char* weightsvc_last_error(void);

bool weightsvc_has_cuda(void);

// What the CPU kernels run on: "avx512", "avx2" or "baseline".
const char* weightsvc_simd_level(void);

// Allows one of those levels at most. Returns false for any other name.
bool weightsvc_cap_simd_level(const char* name);

#ifdef __cplusplus
}
#endif
