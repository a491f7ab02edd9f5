"""HDF5 files: the container, and the dialects that say what its datasets mean."""
