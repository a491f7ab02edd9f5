add_compile_options(-fvisibility=hidden)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*/cpu*.cc)
file(GLOB inner_loops CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*/simd.cc)
add_library(weightsvc_cpu STATIC ../call.cc dispatch.cc graph.cc thread_pool.cc ${kernels})
target_link_libraries(weightsvc_cpu PUBLIC Threads::Threads)

function(add_simd_level level)
  add_library(weightsvc_${level} OBJECT simd.cc ${inner_loops})
  target_compile_definitions(weightsvc_${level} PRIVATE WEIGHTSVC_LEVEL=${level})
  target_compile_options(weightsvc_${level} PRIVATE ${ARGN})
  target_sources(weightsvc_cpu PRIVATE $<TARGET_OBJECTS:weightsvc_${level}>)
endfunction()

add_simd_level(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # dispatch.cc tests the CPU for the same features.
  add_simd_level(avx2 -mavx2 -mbmi -mpopcnt)
  add_simd_level(avx512 -mavx512f -mavx512dq -mbmi -mpopcnt)
  target_compile_definitions(weightsvc_cpu PUBLIC WEIGHTSVC_HAS_AVX_KERNELS)
endif()
