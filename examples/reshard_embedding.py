"""Three processes save their rows of an embedding as one version. Two others read it, cut differently."""

import multiprocessing
import tempfile

import numpy as np

import weightsvc

ROWS, WIDTH = 100_000, 16


def rows_of(worker, workers):
    return slice(ROWS * worker // workers, ROWS * (worker + 1) // workers)


def trained(rows):
    return np.arange(rows.start * WIDTH, rows.stop * WIDTH, dtype="float32").reshape(-1, WIDTH)


def write(location, rows):
    draft = weightsvc.connect(location).draft("ranker", "step-9000")
    draft.write("table", trained(rows), offset=(rows.start, 0), shape=(ROWS, WIDTH))


def read(location, rows):
    with weightsvc.connect(location).open("ranker:prod") as checkpoint:
        np.testing.assert_array_equal(checkpoint["table"][rows], trained(rows))
    return f"Read rows {rows.start} to {rows.stop}."


if __name__ == "__main__":
    # On a cluster, the location is a server's URL.
    with tempfile.TemporaryDirectory() as location, multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(write, [(location, rows_of(worker, 3)) for worker in range(3)])

        # Nobody sees the version before this, which checks that the parts leave no gap and do not overlap.
        with (
            weightsvc.connect(location).draft("ranker", "step-9000").commit("prod", expect=["table"]) as saved
        ):
            print(f"{saved.ref} has parts at", *(offset for offset, _ in saved["table"].parts))

        print(*pool.starmap(read, [(location, rows_of(worker, 2)) for worker in range(2)]), sep="\n")
