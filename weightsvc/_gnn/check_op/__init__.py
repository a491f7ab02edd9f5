"""`check` has `check_op`, and `doctor` runs that on our own ops for `weightsvc doctor`."""
