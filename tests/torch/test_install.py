"""cluster.install() changes its process for good, so each case has one of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
INSTALL = "from weightsvc.torch import cluster; cluster.install()"


def run(*lines, first_on_path=""):
    path = os.pathsep.join(filter(None, [str(first_on_path), os.environ.get("PYTHONPATH")]))
    code = "\n".join(["import sys; sys.modules['tensorflow'] = None", *lines])
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, check=True)


def folder_of_pyg(release):
    """`make slow-test` installs 2.7 in a folder beside 2.8."""
    beside = Path(importlib.util.find_spec("torch_geometric").origin).parents[1]
    return beside / "older" if release == "2.7" else beside


def write_package(folder, name, code):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(code)


@pytest.mark.parametrize("release", ["2.7", "2.8"])
@pytest.mark.parametrize("before", ["", "import torch_geometric"])
def test_pytorch_geometric_runs_on_our_kernels(release, before):
    run(
        before,
        "import warnings; warnings.filterwarnings('error', '.*(torch.cluster|stock PyTorch)')",
        INSTALL,
        INSTALL,
        "import torch_geometric",
        f"assert torch_geometric.__version__.startswith({release!r})",
        "assert 'pyg_lib' not in sys.modules and not torch_geometric.typing.WITH_PYG_LIB",
        "from tests.torch import geometric",
        "geometric.check_layers(); geometric.check_functions()",
        "geometric.check_compilers()" if before else "",
        first_on_path=folder_of_pyg(release),
    )


def test_torch_cluster_can_be_imported_without_pytorch_geometric():
    run(
        "sys.modules['torch_geometric'] = None",
        INSTALL,
        "import importlib.util, torch_cluster",
        "from torch_cluster import fps, knn, knn_graph, nearest, radius",
        "from torch_cluster.radius import radius_graph",
        "assert (radius, radius_graph) == (cluster.radius, cluster.radius_graph)",
        "assert importlib.util.find_spec('torch_cluster') and 'batch_size' in knn.__doc__",
    )


def test_a_real_torch_cluster_stays_while_pyg_gets_our_operators(tmp_path):
    write_package(tmp_path, "torch_cluster", "knn = 'theirs'")
    run(
        INSTALL,
        "import torch, torch_cluster, torch_geometric",
        "assert torch_cluster.knn == 'theirs' and not hasattr(torch_cluster, 'fps')",
        "assert torch_geometric.nn.knn_graph(torch.rand(3, 2), 1).shape == (2, 3)",
        first_on_path=tmp_path,
    )


def test_a_torch_cluster_that_does_not_load_is_replaced(tmp_path):
    write_package(tmp_path, "torch_cluster", "raise OSError('undefined symbol')")
    run(INSTALL, "import torch_cluster; assert torch_cluster.knn is cluster.knn", first_on_path=tmp_path)


def test_the_operators_of_a_real_pyg_lib_stay(tmp_path):
    code = """
import types, torch
library = torch.library.Library("pyg", "FRAGMENT")
library.define("nearest(Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y) -> Tensor")
library.impl("nearest", lambda *_: torch.tensor([42]), "CPU")
ops, sampler = types.SimpleNamespace(nearest=None), types.SimpleNamespace(neighbor_sample=lambda: None)
"""
    write_package(tmp_path, "pyg_lib", code)
    run(
        INSTALL,
        "import torch; from torch_geometric.nn import knn, nearest",
        "x = torch.zeros(1, 2)",
        "assert nearest(x, x).tolist() == [42] and knn(x, x, 1).tolist() == [[0], [0]]",
        first_on_path=tmp_path,
    )
