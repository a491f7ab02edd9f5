"""Finds and loads a compiled library, and tells the user when its kernels cannot run."""

import ctypes
import functools
import os
import warnings
from importlib import metadata
from pathlib import Path

from weightsvc._base.environment import installed_name
from weightsvc._base.errors import FormatError, UnavailableError
from weightsvc._kernels import self_test


class FallbackWarning(RuntimeWarning):
    """The ops run on a framework's stock ops, although the user did not ask for that."""


def find(file_name: str) -> Path:
    """Return the path of a compiled file, or raise an UnavailableError that says how to get it."""
    beside_this_file = Path(__file__).with_name("compiled") / file_name
    if beside_this_file.exists():
        return beside_this_file
    # An editable install leaves the sources where they are, and puts only compiled files in site-packages.
    name = installed_name()
    for distribution in metadata.distributions(name=name):
        installed = Path(str(distribution.locate_file(f"weightsvc/_kernels/compiled/{file_name}")))
        if installed.exists():
            return installed
    raise UnavailableError(
        f"{name} was installed without its compiled kernels. To get them, install a C++ compiler"
        f" on Linux and reinstall {name} with pip's --force-reinstall --no-cache-dir"
    )


@functools.cache
def built_without_cuda() -> str:
    """Return the message for a GPU that the library has no kernels for."""
    name = installed_name()
    return (
        f"{name} was built without CUDA. To get its GPU kernels, put nvcc on the PATH and reinstall"
        f" {name} with pip's --force-reinstall --no-cache-dir"
    )


@functools.cache
def warn_of_fallback(framework: str, reason: str) -> None:
    """Warn that the twins run in place of the kernels, once for each reason."""
    message = f"The KNN ops are running on stock {framework} ops: same results, much slower. {reason}."
    warnings.warn(message, FallbackWarning, stacklevel=2)


class KernelLibrary:
    """A loaded library, with the functions that the bindings of both frameworks have."""

    def __init__(self, path: Path) -> None:
        try:
            self.functions = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"{path} does not load: {error}") from error
        self.functions.weightsvc_simd_level.restype = ctypes.c_char_p
        self.functions.weightsvc_cap_simd_level.restype = ctypes.c_bool
        self.functions.weightsvc_has_cuda.restype = ctypes.c_bool
        self.has_cuda = bool(self.functions.weightsvc_has_cuda())
        self.self_test = path.with_name(self_test.PROGRAM)

    def apply_simd_cap(self) -> None:
        """Pass on WEIGHTSVC_SIMD, which users may well set after the import."""
        cap = os.environ.get("WEIGHTSVC_SIMD") or "avx512"
        if not self.functions.weightsvc_cap_simd_level(os.fsencode(cap)):
            raise FormatError(f"WEIGHTSVC_SIMD is {cap!r}. Set it to avx512, avx2 or baseline, or unset it.")

    def simd_level(self) -> str:
        return str(self.functions.weightsvc_simd_level().decode())
