"""The examples run, and so do the `python` and `bash` blocks of the docs, page by page and in order."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import weightsvc
from tests import services
from tests.servers import serve_in_process
from tests.shared_data import shared_path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TORCH_PAGES = [ROOT / "docs" / name for name in ("torch-ops.md", "guides/gnn.md", "guides/pytorch.md")]
WITH_PYTORCH = [ROOT / "examples" / name for name in ("gpt2_there_and_back.py", "resnet18_from_pytorch.py")]
PARTICLENET = ROOT / "examples" / "particlenet.py"
WITH_TORCHRUN = ROOT / "examples" / "resume_on_other_ranks.py"
# Examples that need PyTorch, and their authors' weights. Each has a folder of its name in the test data.
TORCH_NETWORKS = {
    ROOT / "examples" / "jetnet_particlenet.py": "pnet_state_dict.pt",
    ROOT / "examples" / "dgcnn_s3dis.py": "model_6.t7",
}
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(script, directory, *arguments, prefix=()):
    """Run a Python script in a directory, check that it succeeds, and return what it printed."""
    # Without this, curl would succeed on an HTTP error.
    (directory / ".curlrc").write_text("fail-with-body\n")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "CURL_HOME": str(directory)}
    done = subprocess.run(
        [*prefix, sys.executable, script, *arguments],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


@pytest.mark.manual
@pytest.mark.parametrize(
    "example",
    sorted({*ROOT.glob("examples/*.py")} - {*WITH_PYTORCH, *TORCH_NETWORKS, PARTICLENET, WITH_TORCHRUN}),
    ids=lambda p: p.stem,
)
def test_example(example, tmp_path, registry_path):
    prefix = services.in_own_network() if example.stem == "parameter_servers" else ()
    assert run(example, tmp_path, prefix=prefix)
    assert not registry_path.exists()


@pytest.mark.manual
def test_particlenet_gives_the_reference_logits(tmp_path):
    files = (shared_path(f"gnn/ParticleNet_kin{ending}") for ending in (".pt", "_reference.npz"))
    assert float(run(PARTICLENET, tmp_path, *files).split()[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("example", TORCH_NETWORKS, ids=lambda path: path.stem)
def test_a_network_in_pytorch_gives_the_reference_logits(example, server, tmp_path):
    folder = shared_path(f"gnn/{example.stem}")
    weights, version = folder / TORCH_NETWORKS[example], f"{server.url}/{example.stem}:prod"
    weightsvc.save(weightsvc.open(weights), version)
    for source in (weights, version):
        assert float(run(example, tmp_path, source, folder / "reference.npz").split()[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("example", WITH_PYTORCH, ids=lambda path: path.stem)
def test_example_with_a_published_model(example, tmp_path):
    assert "differ by" in run(example, tmp_path)


@pytest.mark.slow
def test_a_run_of_torchrun_resumes_on_fewer_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torchrun = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    for ranks, steps in ((2, 10), (1, 20)):
        options = "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
        printed = run("-m", tmp_path, *torchrun, *options, WITH_TORCHRUN, f"--steps={steps}")
        assert [line.partition(":")[0] for line in printed.splitlines()] == [f"step {steps} on {ranks} ranks"]
    assert weightsvc.open("sharded-mlp:2").metadata["loss"] < weightsvc.open("sharded-mlp:1").metadata["loss"]


def pages_with_snippets():
    for page in PAGES:
        if BLOCK.search(page.read_text()):
            mark = pytest.mark.slow if page in TORCH_PAGES else pytest.mark.manual
            yield pytest.param(page, id=page.stem, marks=mark)


def as_script(text):
    """Return one Python script that runs all of a page's blocks in order."""
    steps = ["import subprocess"]
    for language, code in BLOCK.findall(text):
        if language == "python":
            steps.append(code)
        else:
            steps.append(f"subprocess.run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)")
    return "\n".join(steps)


@pytest.mark.parametrize("page", list(pages_with_snippets()))
def test_snippets(page, tmp_path, registry_path):
    services.program("curl")
    with serve_in_process(registry_path) as server:
        # This server stands in for the one that a page starts, whose port may be taken.
        text = page.read_text().replace("weightsvc serve &", "").replace("http://127.0.0.1:8470", server.url)
        (tmp_path / "page.py").write_text(as_script(text))
        run("page.py", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if fragment:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert fragment in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
