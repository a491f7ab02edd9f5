"""What `weightsvc.hgcalml` offers."""
