"""The registry as a storage of `torch.distributed.checkpoint`, for its `save`, `async_save` and `load`."""

from weightsvc._frameworks.dcp.reader import RegistryReader
from weightsvc._frameworks.dcp.writer import RegistryWriter

__all__ = ["RegistryReader", "RegistryWriter"]
