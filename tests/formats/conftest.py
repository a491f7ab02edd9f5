import pytest


@pytest.fixture
def folder(tmp_path):
    """An empty directory, which leaves room beside it for files that must not be in it."""
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


@pytest.fixture(params=["a sample", pytest.param("all rounds", marks=pytest.mark.slow)])
def fuzz_rounds(request):
    """How many mutations to try. The default suite runs the first fifth of those that the slow one runs."""
    rounds = request.config.getoption("--fuzz-rounds")
    return rounds // 5 if request.param == "a sample" else rounds
