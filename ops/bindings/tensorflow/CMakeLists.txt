# Python loads TensorFlow with its symbols private, so the library has to name it as a dependency. An
# empty stand-in with the same soname does that with no TensorFlow at hand. It is not installed.
file(CONFIGURE OUTPUT stand_in.cc CONTENT "")
add_library(tensorflow_framework SHARED ${CMAKE_CURRENT_BINARY_DIR}/stand_in.cc)
set_target_properties(tensorflow_framework PROPERTIES SOVERSION 2)

add_library(weightsvc_binding STATIC context.cc)
target_link_libraries(weightsvc_binding PUBLIC tensorflow_framework weightsvc_loadable weightsvc_cpu)
target_link_options(weightsvc_binding INTERFACE LINKER:--no-as-needed)

add_library(weightsvc_ops MODULE library.cc)
target_link_libraries(weightsvc_ops PRIVATE weightsvc_binding weightsvc_cpu $<TARGET_NAME_IF_EXISTS:weightsvc_cuda>)
set_target_properties(weightsvc_ops PROPERTIES SKIP_BUILD_RPATH ON)

install(TARGETS weightsvc_ops LIBRARY DESTINATION ${package_folder})
