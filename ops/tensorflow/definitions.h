#pragma once

namespace weightsvc::binding {

// Tells TensorFlow the ops' names, signatures and shape functions. A second call aborts the process.
void register_definitions();

}  // namespace weightsvc::binding
