"""What `weightsvc.testing` offers."""
