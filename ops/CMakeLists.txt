cmake_minimum_required(VERSION 3.20)
project(weightsvc_ops LANGUAGES NONE)

option(WEIGHTSVC_TENSORFLOW "Also build the binding for TensorFlow" ON)
# It is no Python package, so that tools which import every module do not take the libraries for modules.
set(package_folder weightsvc/_kernels/compiled)

# Without the libraries the package still works: the ops run on their twins of stock ops, and warn once.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(WARNING "The KNN kernels need Linux and a C++17 compiler. Installing weightsvc without them.")
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next build in this directory looks again
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)
include_directories(${PROJECT_SOURCE_DIR})
# A fused multiply-add rounds differently, and only some CPUs have one.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")

set(WEIGHTSVC_CUDA "$ENV{WEIGHTSVC_CUDA}" CACHE STRING "ON to insist on CUDA, OFF to leave it out; else if found")
if(WEIGHTSVC_CUDA STREQUAL "")
  check_language(CUDA)
endif()
if(WEIGHTSVC_CUDA OR (WEIGHTSVC_CUDA STREQUAL "" AND CMAKE_CUDA_COMPILER))
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(choose_architectures ON)
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  if(choose_architectures OR WEIGHTSVC_CHOOSES_ARCHITECTURES)
    # enable_language caches the compiler's default, which the next run must not take for the user's.
    set(WEIGHTSVC_CHOOSES_ARCHITECTURES ON CACHE INTERNAL "")
    include(runtime/cuda/architectures.cmake)
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    add_subdirectory(runtime/cuda)
  elseif(WEIGHTSVC_CUDA)
    message(FATAL_ERROR "The CUDA kernels need nvcc 12 or later, not ${CMAKE_CUDA_COMPILER_VERSION}.")
  else()
    message(WARNING "The CUDA kernels need nvcc 12 or later. Building those for the CPU only.")
  endif()
endif()

add_subdirectory(runtime/cpu)

# What a library needs that Python loads. It shows only its own C functions, so that the two bindings can share
# a process. It is never unloaded, because the pool's threads run its code until the process ends.
add_library(weightsvc_loadable INTERFACE)
target_link_options(weightsvc_loadable INTERFACE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/bindings/exports.map LINKER:-z,nodelete)

add_subdirectory(bindings/c)
if(WEIGHTSVC_TENSORFLOW)
  add_subdirectory(bindings/tensorflow)
endif()
add_subdirectory(check EXCLUDE_FROM_ALL)

if(TARGET weightsvc_cuda)
  add_executable(weightsvc_self_test check/self_test.cc)
  target_link_libraries(weightsvc_self_test PRIVATE weightsvc_cpu weightsvc_cuda)
  install(TARGETS weightsvc_self_test RUNTIME DESTINATION ${package_folder})
endif()
