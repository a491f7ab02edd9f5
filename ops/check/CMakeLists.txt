add_executable(host_check host_check.cc)
target_link_libraries(host_check PRIVATE weightsvc_cpu)

add_library(emulated_kernels MODULE emulated_card.cc)
target_link_libraries(emulated_kernels PRIVATE weightsvc_c weightsvc_loadable)

if(WEIGHTSVC_TENSORFLOW)
  add_library(emulated_ops MODULE emulated_library.cc)
  target_link_libraries(emulated_ops PRIVATE weightsvc_binding)
  set_target_properties(emulated_ops PROPERTIES SKIP_BUILD_RPATH ON)
endif()
