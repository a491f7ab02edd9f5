"""Each of HGCalML's layers, loaded from a file, against its rule in NumPy."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.gnn.hgcalml_files import HgcalmlFile, output
from tests.ops import oracle

RANDOM = np.random.default_rng(0)
SPLITS = np.int32([0, 3, 3, 24])
X, COORDS, HITS = (RANDOM.normal(size=(24, width)).astype("f4") / 2 for width in (4, 2, 10))
SCORE, EDGE_SCORE = np.float32(RANDOM.random((24, 1)) * 1.4 - 0.2), RANDOM.random((24, 4, 1), "f4")
INDICES, DISTSQ = oracle.select_knn(COORDS, 5, SPLITS)
DISTSQ = np.float32(DISTSQ)
HOLED = np.where((RANDOM.random((24, 5)) < 0.3) & (np.arange(5) > 0), -1, INDICES).astype("i4")
SHUFFLED = np.float32(RANDOM.integers(0, 4, (24, 5)) / 2)
PICKED = np.int32([[5], [2], [20]])
KERNEL, BIAS, ROW = (RANDOM.normal(size=shape).astype("f4") for shape in ((4, 2), (2,), (1, 4)))


def take(indices, values, fill):
    return np.where(indices[:, :, None] >= 0, values[indices], fill)


def processed():
    hits = np.float64(HITS)
    hits[:, [1, 7]] = np.abs(hits[:, [1, 7]])
    hits[:, 3] = 2 * np.arctan(np.exp(-hits[:, 1]))
    mean = [0.0395022651, 2.46088736, 0, 1.56797723, 354.114793, 0, 0, 347.267313, -0.373342582, 0.761663214]
    return (hits - mean) / [
        0.16587503,
        0.36627547,
        1,
        1.39035478,
        22.55941696,
        50,
        50,
        21.75297722,
        1.89301789,
        0.14808707,
    ]


def exchanged():
    events = [X[begin:end] for begin, end in itertools.pairwise(SPLITS) if end > begin]
    return np.vstack([[[*e.mean(0), *e.min(0), *e.max(0), *hit] for hit in e] for e in events])


def selected(k, radius=np.inf):
    keys = np.where(HOLED < 0, np.inf, SHUFFLED)
    keys[:, 0] = -1
    distsq, indices = (
        np.take_along_axis(a, np.argsort(keys, kind="stable")[:, :k], 1) for a in (SHUFFLED, HOLED)
    )
    return np.where(distsq > radius, 0, distsq), np.where(distsq > radius, -1, indices)


def grouped(as_pair):
    members, seeds, groups, splits = oracle.local_group(SCORE[:, 0].clip(0, 1), HOLED, SPLITS, 0.4)
    step_back = [24, seeds[:, None]] if as_pair else [groups[:, None]]
    return members, seeds[:, None], *step_back, splits


def accumulated(*reductions):
    return np.hstack([getattr(np, f"nan{name}")(take(HOLED, X, np.nan), axis=1) for name in reductions])


def attended():
    def mean_from(shift):
        distsq = np.square(take(HOLED, COORDS, 0) - (COORDS + np.tanh(shift))[:, None]).sum(2)
        return oracle.accumulate_knn(np.exp(-10 * distsq), HITS, HOLED, mean_and_max=False)

    return np.hstack([mean_from(X @ KERNEL + BIAS), mean_from(X @ -KERNEL + 2 * BIAS)])


def gravnet():
    indices, distsq = oracle.select_knn(X @ KERNEL, 4, SPLITS)
    messages = oracle.messages(np.maximum(X @ -KERNEL + BIAS, 0), indices[:, 1:], distsq[:, 1:])
    return (
        np.maximum(np.hstack([messages, X]) @ np.vstack([KERNEL, -KERNEL]) - BIAS, 0),
        X @ KERNEL,
        indices,
        distsq,
    )


KEPT, EDGES = np.flatnonzero(SCORE > 0.5)[:, None], HOLED[:, 1:, None] >= 0
GOOEY = {
    "weights": {"mean": ROW, "variance": ROW**2, "viscosity": 0.9, "total": 3, "count": 4},
    "epsilon": 0.01,
    "soft_mean": True,
}
ATTENTION = {"0/kernel": KERNEL, "0/bias": BIAS, "1/kernel": -KERNEL, "1/bias": 2 * BIAS}
GRAVNET = {
    "weights": {
        "1/kernel": -KERNEL,
        "1/bias": BIAS,
        "2/kernel": KERNEL,
        "3/kernel": np.vstack([KERNEL, -KERNEL]),
        "3/bias": -BIAS,
        "4/Variable": 2,
    },
    "n_neighbours": 3,
    "n_dimensions": 2,
    "n_filters": 2,
    "n_propagate": 2,
    "sumwnorm": False,
}
GROUPS = {"weights": {"1/Variable": 0.4}, "threshold": 0.9}
SLICE = [{"class_name": "__ellipsis__"}, {"start": None, "stop": -1, "step": 2}]
MODES = {
    "meanmax": ["mean", "max"],
    "minmeanmax": ["min", "mean", "max"],
    **{m: [m] for m in ("sum", "mean", "min", "max")},
}
LOSSES = [
    "LLEdgeClassifier",
    "LLClusterCoordinates",
    "LLFillSpace",
    "LLNotNoiseClassifier",
    "LLFullObjectCondensation",
]
# Each has a class, its settings and weights, its inputs, and the outputs that it must give.
CASES = [
    *((name, {"scale": 2, "print_loss": True, "weights": {"x_time": 1}}, [X, SCORE], X) for name in LOSSES),
    *((name, {}, [X, SCORE], X) for name in ("PlotCoordinates", "MLReductionMetrics")),
    *((name, {"dynamic": True}, X, X) for name in ("StopGradient", "AverageDistanceRegularizer")),
    ("CastRowSplits", {}, np.int64(SPLITS[:, None]), SPLITS),
    ("SelectFeatures", {"index_left": 1, "index_right": 3}, X, X[:, 1:3]),
    ("ScalarMultiply", {"factor": -3.0}, X, -3 * X),
    ("ElementScaling", {"weights": {"scales": ROW}}, X, X * ROW),
    ("RemoveSelfRef", {}, INDICES, INDICES[:, 1:]),
    (
        "SlicingOpLambda",
        {"keywords": {"slice_spec": {"class_name": "__tuple__", "items": SLICE}}},
        X,
        X[..., :-1:2],
    ),
    ("SelectFromIndices", {}, [PICKED, X, INDICES], (X[[5, 2, 20]], INDICES[[5, 2, 20]])),
    *(
        (
            "CreateTruthSpectatorWeights",
            {"threshold": 0.5, "minimum": 0.1, "active": active},
            [SCORE, PICKED],
            out,
        )
        for active, out in ((True, 0.9 * (SCORE > 0.5)), (False, SCORE))
    ),
    ("ProcessFeatures", {"newformat": True}, HITS, processed()),
    ("GooeyBatchNorm", GOOEY, X, (X - ROW) / (ROW**2 + 0.01)),
    ("GooeyBatchNorm", {**GOOEY, "variance_only": True}, X, (X - ROW) / (ROW**2 + 0.01) + ROW),
    ("RaggedGlobalExchange", {}, [X, SPLITS], exchanged()),
    ("KNN", {"K": 4, "radius": -1.0}, [COORDS, SPLITS], (INDICES, DISTSQ)),
    ("KNN", {"K": 4, "radius": 0.3}, [COORDS, SPLITS], oracle.select_knn(COORDS, 5, SPLITS, 0.3)),
    (
        "KNN",
        {
            "K": 4,
            "radius": "dynamic",
            "use_approximate_knn": True,
            "min_bins": [3, 3],
            "weights": {"1/Variable": 0.1},
        },
        [COORDS, SPLITS],
        (np.where(INDICES < 0, INDICES[:, :1], INDICES), DISTSQ),
    ),
    ("RecalcDistances", {}, [X, HOLED], np.square(take(HOLED, X, 0) - X[:, None]).sum(2)),
    ("SortAndSelectNeighbours", {"K": 3, "sort": False}, [SHUFFLED, HOLED], selected(3)),
    ("SortAndSelectNeighbours", {"K": -1, "radius": 1.0}, [SHUFFLED, HOLED], selected(5, 1.0)),
    ("EdgeCreator", {"addself": False}, [HOLED, X], X[:, None] - take(HOLED[:, 1:], X, -1)),
    ("EdgeCreator", {"addself": True}, [HOLED, X], X[:, None] - take(HOLED, X, -1)),
    (
        "EdgeSelector",
        {"threshold": 0.6},
        [EDGE_SCORE, INDICES],
        np.where(np.c_[np.ones(24), EDGE_SCORE[:, :, 0]] < 0.6, -1, INDICES),
    ),
    ("GroupScoreFromEdgeScores", {}, [EDGE_SCORE, HOLED], (EDGE_SCORE * EDGES).sum(1) / (EDGES.sum(1) + 1)),
    *(
        ("NeighbourGroups", {**GROUPS, "return_backscatter": b}, [SCORE, HOLED, SPLITS], grouped(b))
        for b in (False, True)
    ),
    *(
        ("AccumulateNeighbours", {"mode": mode}, [X, HOLED], accumulated(*parts))
        for mode, parts in MODES.items()
    ),
    (
        "AccumulateNeighbours",
        {"mode": "gnlike"},
        [X, HOLED],
        oracle.accumulate_knn(np.ones((24, 5)), X, HOLED),
    ),
    (
        "NoiseFilter",
        {"threshold": 0.5, "return_backscatter": True},
        [SCORE, SPLITS],
        (KEPT, np.searchsorted(KEPT[:, 0], SPLITS), 24, KEPT),
    ),
    (
        "MultiAttentionGravNetAdd",
        {"n_attention_kernels": 2, "weights": ATTENTION},
        [X, HITS, COORDS, HOLED],
        attended(),
    ),
    ("RaggedGravNet", GRAVNET, [X, SPLITS], gravnet()),
    (
        "DistanceWeightedMessagePassing",
        {"n_feature_transformation": [2], "weights": {"it/5/0/kernel": KERNEL, "it/5/0/bias": BIAS}},
        [X, INDICES, DISTSQ],
        np.hstack([oracle.messages(np.maximum(X @ KERNEL + BIAS, 0), INDICES, DISTSQ), X]),
    ),
    (
        "Dense",
        {
            "units": 2,
            "activation": "tanh",
            "kernel_initializer": {"class_name": "EyeInitializer", "config": {}},
            "weights": {"kernel": KERNEL, "bias": BIAS},
        },
        X,
        np.tanh(X @ KERNEL + BIAS),
    ),
    (
        "BatchNormalization",
        {
            "axis": [1],
            "epsilon": 0.1,
            "center": False,
            "weights": {"gamma": -ROW[0], "moving_mean": ROW[0], "moving_variance": ROW[0] ** 2},
        },
        X,
        -ROW * (X - ROW) / np.sqrt(ROW**2 + 0.1),
    ),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Run one model that has a layer for each case: as it was loaded, and saved, loaded again and traced."""
    directory = tmp_path_factory.mktemp("layers")
    file, arrays, outputs = HgcalmlFile(), {}, {}
    for case, (class_name, options, inputs, expected) in enumerate(CASES):
        made, named = file.layer_on_new_inputs(class_name, f"case{case}", inputs, **options)
        arrays |= named
        for number in range(len(tf.nest.flatten(expected))):
            outputs[f"case{case}_out{number}"] = output(made, number)
    model = weightsvc.load_model(file.write(directory / "net.h5", outputs))
    again = weightsvc.load_model(weightsvc.connect(directory / "registry").save(model, "net"))
    signature = {name: tf.TensorSpec([None, *array.shape[1:]], array.dtype) for name, array in arrays.items()}
    return model(arrays), tf.function(again, [signature], autograph=False)(arrays)


@pytest.mark.parametrize("case", range(len(CASES)), ids=[class_name for class_name, *_ in CASES])
def test_a_layer_loads_computes_and_is_saved(results, case):
    *_, expected = CASES[case]
    for outputs in results:
        for number, wanted in enumerate(tf.nest.flatten(expected)):
            seen = outputs[f"case{case}_out{number}"]
            assert seen.shape == np.shape(wanted)
            np.testing.assert_allclose(seen, wanted, rtol=1e-5, atol=1e-5)
