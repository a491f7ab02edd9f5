import pytest

from tests.ops.devices import TORCH_BACKENDS, torch_device


@pytest.fixture
def without_library(monkeypatch):
    """Hide the compiled library, as in an install without a compiler."""
    from weightsvc import UnavailableError
    from weightsvc._kernels.library import warn_of_fallback
    from weightsvc.torch import _compiled

    monkeypatch.setattr(_compiled, "LIBRARY", UnavailableError("The test has hidden the library"))
    warn_of_fallback.cache_clear()


@pytest.fixture(params=TORCH_BACKENDS)
def device(request, monkeypatch):
    """Make each back end in turn the one that runs, and give its device."""
    if request.param == "torch":
        request.getfixturevalue("without_library")
        monkeypatch.setattr("weightsvc.torch._backend.warn_of_fallback", lambda framework, reason: None)
    return torch_device(request.param, monkeypatch)
