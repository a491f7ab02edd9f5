"""Versions that differ in 1% of their values, against plain ones: `python -m benchmarks.patches`."""

import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import weightsvc
from benchmarks.race import print_header, print_table_head, race, run_parts, timed
from benchmarks.weights import noise
from tests.relay import Relay
from tests.servers import serve_in_process
from weightsvc._checkpoint.dtypes import Array

SCRATCH = tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-")
os.environ.update(WEIGHTSVC_CACHE="off", WEIGHTSVC_ACCESS_LOG="off")
RANDOM = np.random.default_rng(0)
ROWS, VERSIONS = 200_000, 64


def change_rows(table: Array) -> None:
    table[RANDOM.choice(ROWS, ROWS // 100, replace=False)] = RANDOM.normal(size=(ROWS // 100, table.shape[1]))


def nudge_elements(table: Array) -> None:
    """Move 1% of the elements to the next value up or down, as a small learning rate does."""
    bits = table.reshape(-1).view(np.int16)
    bits[RANDOM.integers(len(bits), size=len(bits) // 100)] += RANDOM.choice(
        np.int16([-1, 1]), len(bits) // 100
    )


def on_disk(root: Path) -> int:
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def history(title: str, table: Array, change: Callable[[Array], None], rounds: int) -> None:
    """Save many versions, with `change` before each, and compare them with versions that have no patches."""
    root, plain_root = (Path(tempfile.mkdtemp(dir=SCRATCH.name)) for _ in range(2))
    registry, plain = weightsvc.connect(root), weightsvc.connect(plain_root)
    registry.save({"table": table}, "net")
    first, sizes, pushes, plain_pushes = on_disk(root), [], [], []
    for number in range(2, VERSIONS + 1):
        change(table)
        pushes.append(timed(registry.save, {"table": table}, "net"))
        sizes.append(on_disk(root))
        if number % 16 == 0:
            plain_pushes.append(timed(plain.save, {"table": table}, f"net-{number}"))
    rows = np.sort(RANDOM.choice(ROWS, 1000, replace=False))
    peer = plain.open(f"net-{VERSIONS}:1")["table"]

    def slowdown(index: Any) -> str:
        ratios = []
        for number in range(2, VERSIONS + 1):
            ours = registry.open(f"net:{number}")["table"]

            def check(results: dict[str, Any], is_last: bool = number == VERSIONS) -> None:
                assert not is_last or results["ours"].tobytes() == results["plain"].tobytes()

            contenders = {"ours": lambda v=ours: v[index], "plain": lambda: peer[index]}
            seconds = race(contenders, check, rounds)
            ratios.append(seconds["ours"] / seconds["plain"])
        return f"{statistics.median(ratios):.2f}x, at most {max(ratios):.2f}x"

    each = statistics.median(plain_pushes)
    figures = {
        "the second version's `new_size`": f"{registry.versions('net')[1].new_size / table.nbytes:.2%}",
        "the same, on disk": f"{(sizes[0] - first) / table.nbytes:.2%}",
        f"{VERSIONS} versions on disk": f"{sizes[-1] / first:.2f}x one",
        "the time of a push": f"{statistics.median(pushes) / each:.2f}x, at most {max(pushes) / each:.2f}x",
        "the time of a whole read": slowdown(...),
        "the time of 1,000 random rows": slowdown(rows),
    }
    print_table_head(title, "against a plain version")
    print(*(f"| {work} | {figure} |" for work, figure in figures.items()), sep="\n")


def rows(rounds: int) -> None:
    history("1% of float32 rows", noise(ROWS, 128), change_rows, rounds)


def elements(rounds: int) -> None:
    history("1% of bfloat16 elements", noise(ROWS, 256).astype(ml_dtypes.bfloat16), nudge_elements, rounds)


def dense(rounds: int) -> None:
    table, root = noise(ROWS, 128), Path(tempfile.mkdtemp(dir=SCRATCH.name))
    weightsvc.connect(root).save({"table": table}, "net")
    with serve_in_process(root) as server:
        for how, registry in {
            "embedded": weightsvc.connect(root),
            "over HTTP": weightsvc.connect(server.url),
        }.items():
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for number in range(2 * rounds):
                table *= np.float32(1.0001)
                has_base = number % 2 == 0
                target = "net" if has_base else f"fresh-{len(registry.models())}"
                seconds[has_base].append(timed(registry.save, {"table": table}, target))
            ratio = statistics.median(seconds[True]) / statistics.median(seconds[False])
            print(f"A push in which all values changed, {how}: {ratio:.2f}x the time of a model's first.")


def wire(rounds: int) -> None:
    import tensorflow as tf

    for title, table, change in (
        ("rows", noise(ROWS, 128), change_rows),
        ("elements", noise(ROWS, 256).astype(ml_dtypes.bfloat16), nudge_elements),
    ):
        with (
            serve_in_process(Path(tempfile.mkdtemp(dir=SCRATCH.name))) as server,
            Relay(server.port) as relay,
        ):
            direct, counted = weightsvc.connect(server.url), weightsvc.connect(relay.url)
            plain, model = timed(direct.save, {"table": table}, "net"), {"table": tf.Variable(table)}
            change(table)
            counted.save({"table": table}, "net")
            pushed = relay.sent + relay.received
            weightsvc.restore(model, counted.open("net:2"), since=direct.open("net:1"))
            assert model["table"].numpy().tobytes() == table.tobytes()
            restored = relay.sent + relay.received - pushed
            pushes = []
            for _ in range(rounds):
                change(table)
                pushes.append(timed(direct.save, {"table": table}, "net"))
        print(
            f"1% of {title} over HTTP: a push moves {pushed / table.nbytes:.2%} in "
            f"{statistics.median(pushes) / plain:.2f}x the first one's time, and "
            f"`since` {restored / table.nbytes:.2%}."
        )


if __name__ == "__main__":
    with SCRATCH:
        print_header(table=False)
        run_parts(__doc__, rows, elements, dense, wire)
