add_library(weightsvc_c OBJECT library.cc)
target_link_libraries(weightsvc_c PUBLIC weightsvc_cpu)

add_library(weightsvc_kernels MODULE card.cc)
target_link_libraries(weightsvc_kernels PRIVATE weightsvc_c weightsvc_loadable $<TARGET_NAME_IF_EXISTS:weightsvc_cuda>)

install(TARGETS weightsvc_kernels LIBRARY DESTINATION ${package_folder})
