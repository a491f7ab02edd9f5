"""Tables that change a little from each version to the next."""

import ml_dtypes
import numpy as np


def versions_of_rows(count, rows=2500, share=0.01, columns=128, seed=0):
    """Return tables in which a share of the rows changes. By default they are a full and a short chunk."""
    random = np.random.default_rng(seed)
    tables = [random.random((rows, columns), "float32")]
    while len(tables) < count:
        tables.append(tables[-1].copy())
        changed = random.choice(rows, round(rows * share), replace=False)
        tables[-1][changed] = random.random((len(changed), columns))
    return tables


def versions_of_elements(count, rows=2500):
    """Return bfloat16 tables in which 1% of the elements move to a neighbouring value."""
    random = np.random.default_rng(0)
    tables = [random.normal(size=(rows, 256)).astype(ml_dtypes.bfloat16)]
    while len(tables) < count:
        steps = random.choice(np.int16([-1, 0, 1]), (rows, 256), p=[0.005, 0.99, 0.005])
        tables.append((tables[-1].view(np.int16) + steps).view(ml_dtypes.bfloat16))
    return tables


def save_all(registry, tables, model="net"):
    return [registry.save({"table": table}, model) for table in tables]


def pack_bytes(blobs):
    return sum(blobs.sizes("packs").values())
