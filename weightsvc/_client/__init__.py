"""The remote registry: the HTTP client of a weightsvc server."""
