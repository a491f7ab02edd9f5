cmake_minimum_required(VERSION 3.20)
project(weightsvc_ops LANGUAGES NONE)

# Without the library the package still works: the ops run on their TensorFlow twins, and warn once.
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
add_compile_options(-Wall -Wextra)

add_subdirectory(cpu)
add_subdirectory(tensorflow)
