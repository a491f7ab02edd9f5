"""Weights of realistic shapes. Their values are random, so that no two chunks are equal."""

import numpy as np

from weightsvc._checkpoint.dtypes import Array

_random = np.random.default_rng(0)


def noise(*shape: int) -> Array:
    return _random.random(shape, np.float32)


def bert_base() -> dict[str, Array]:
    """Return variables of BERT-base's shapes: 199 of them, with 438 MB."""
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings/words": (30522, 768),
        "embeddings/positions": (512, 768),
        "embeddings/types": (2, 768),
    }
    dense, norms = {"pooler": (768, 768)}, ["embeddings/norm"]
    for layer in (f"encoder/layer_{number}" for number in range(12)):
        dense |= {f"{layer}/{name}": (768, 768) for name in ("query", "key", "value", "mix")}
        dense |= {f"{layer}/up": (768, 3072), f"{layer}/down": (3072, 768)}
        norms += [f"{layer}/attention_norm", f"{layer}/output_norm"]
    for name, shape in dense.items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
    shapes |= {f"{name}/{leaf}": (768,) for name in norms for leaf in ("gamma", "beta")}
    return {name: noise(*shape) for name, shape in shapes.items()}


def many_small(count: int) -> dict[str, Array]:
    """Return `count` variables of 4 KB each."""
    return {f"block_{number // 100}/layer_{number % 100}/w": noise(32, 32) for number in range(count)}
