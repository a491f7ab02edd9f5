#pragma once

#include <string_view>

namespace weightsvc::binding {

// Tells TensorFlow the ops' names, signatures and shape functions. A second call aborts the process.
void register_definitions();

// The same for one of the four ops that saved HGCalML models hold.
void define_hgcalml_op(std::string_view name);

}  // namespace weightsvc::binding
