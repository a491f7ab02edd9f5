import functools
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from typer.testing import CliRunner

import weightsvc
from tests.gnn.hgcalml_files import HgcalmlFile, output
from tests.gnn.serving import serve_without_weightsvc
from tests.shared_data import shared_path
from weightsvc import FormatError, MismatchError
from weightsvc._cli import app
from weightsvc._frameworks.keras.event_batches import Events
from weightsvc._frameworks.keras.predict import predict

X = np.float32([[1], [0.25], [2], [3], [0]])
SPLITS = np.array([[0], [2], [5]])
EVENTS = {"x": X, "x_rowsplits": SPLITS}


def filtering():
    """Return a file, its outputs, and a tensor that needs the input "truth".

    The model doubles the hits above 0.5 twice, and gives the others -1.
    """
    file = HgcalmlFile()
    x, splits = file.input("x", [1]), file.input("x_rowsplits", [1], "int64")
    truth, _ = file.input("truth", [1], "int32"), file.input("unused", [1])
    rs = file.layer("CastRowSplits", "rs", splits)
    kept = file.layer("NoiseFilter", "filter", [x, rs], threshold=0.5, return_backscatter=True)
    few = file.layer(
        "ScalarMultiply", "double", file.layer("SelectFromIndices", "few", [kept, x]), factor=2.0
    )
    few_truth = file.layer("SelectFromIndices", "few_truth", [kept, truth])
    few = file.call("double", file.layer("LLFillSpace", "loss", [few, few_truth], dynamic=True))
    steps = [[output(kept, 2), output(kept, 3)]]
    return (
        file,
        {
            "y": file.layer("MultiBackScatterOrGather", "back", [few, steps], default=-1.0),
            "row_splits": splits,
        },
        few_truth,
    )


def load(tmp_path, file, outputs, class_name="DictModel", **options):
    return weightsvc.load_model(file.write(tmp_path / "net.h5", outputs, class_name), **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The model of `filtering`. Tests share it, and so its traces."""
    file, outputs, _ = filtering()
    return load(tmp_path_factory.mktemp("filtering"), file, outputs)


def test_inputs_that_feed_only_losses_may_be_left_out(model):
    assert isinstance(model, keras.Model)
    for inputs in (
        EVENTS,
        {"x": np.float64(X[:, 0]), "x_rowsplits": SPLITS[:, 0], "id": X},
        [X, SPLITS, np.int32(X), X],
    ):
        found = model(inputs)
        assert list(found) == ["y", "row_splits"]
        np.testing.assert_array_equal(found["y"], [[4], [-1], [8], [12], [-1]])
    np.testing.assert_array_equal(model.predict_on_batch(EVENTS)["row_splits"], SPLITS)


def test_outputs_that_need_a_missing_input_are_left_out_and_named(tmp_path):
    file, outputs, few_truth = filtering()
    model = load(tmp_path, file, {**outputs, "t": few_truth})
    with pytest.warns(UserWarning, match="leaves out the outputs 't', which need 'truth'"):
        assert set(model(EVENTS)) == {"y", "row_splits"}
    assert model({**EVENTS, "truth": np.arange(5)})["t"].numpy().tolist() == [[0], [2], [3]]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"X": X, "x_rowsplits": SPLITS}, MismatchError, "needs 'x', but got 'X', 'x_rowsplits'"),
        ([X, SPLITS], MismatchError, "got 2 inputs without names, but has 4"),
        ({**EVENTS, "x": X.T}, MismatchError, r"'x' must have the shape \(None, 1\)"),
        ({**EVENTS, "x": X[1:]}, tf.errors.InvalidArgumentError, "row_splits must rise"),
        ({**EVENTS, "x_rowsplits": SPLITS + 0.5}, tf.errors.InvalidArgumentError, "int64 cannot hold"),
    ],
)
def test_bad_input_is_named(model, inputs, error, message):
    with pytest.raises(error, match=message):
        model(inputs)


def test_predict_keeps_events_whole(model):
    np.testing.assert_array_equal(model.predict(EVENTS, batch_size=2)["y"], model(EVENTS)["y"])


def dataset_of(batches):
    specs = {name: tf.TensorSpec([None, *array.shape[1:]], array.dtype) for name, array in batches[0].items()}
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)


def reducing(return_backscatter):
    """Return a file and its outputs, which hold every kind of integer that HGCalML's layers make."""
    file = HgcalmlFile()
    x, splits = file.input("x", [1]), file.input("x_rowsplits", [1], "int64")
    truth, rs = file.input("truth", [1], "int32"), file.layer("CastRowSplits", "rs", splits)
    kept = file.layer("NoiseFilter", "filter", [x, rs], threshold=0.2, return_backscatter=True)
    few = file.layer("SelectFromIndices", "few", [kept, x, truth])
    knn = file.layer("KNN", "knn", [few, output(kept, 1)], K=3)
    nearest = output(file.layer("SortAndSelectNeighbours", "sort", [output(knn, 1), knn], K=2), 1)
    groups = file.layer(
        "NeighbourGroups",
        "groups",
        [few, nearest, output(kept, 1)],
        {"1/Variable": 0.5},
        return_backscatter=return_backscatter,
    )
    return file, {
        "row_splits": splits,
        "cast": rs,
        "truth": output(few, 1),
        "others": file.layer("RemoveSelfRef", "others", nearest),
        "of_seeds": file.layer("SelectFromIndices", "of_seeds", [output(groups, 1), knn]),
        **{f"filter_{number}": output(kept, number) for number in range(4)},
        **{f"groups_{number}": output(groups, number) for number in range(4 + return_backscatter)},
    }


@pytest.mark.parametrize("return_backscatter", [False, True])
def test_batches_are_joined_as_if_they_had_been_one(tmp_path, return_backscatter):
    model = load(tmp_path, *reducing(return_backscatter))
    arrays = {
        "x": np.random.default_rng(0).random((20, 1), "f4"),
        "x_rowsplits": np.c_[[0, 6, 6, 9, 15, 20]],
        "truth": np.int32(np.c_[0:20] % 4),
    }
    dataset = dataset_of(list(Events(arrays).batches(2)))
    whole = {name: value.numpy() for name, value in model(arrays).items()}
    for joined in (model.predict(dataset, verbose=0), predict(model, arrays, 2)):
        assert joined.keys() == whole.keys()
        for name, expected in whole.items():
            np.testing.assert_array_equal(joined[name], expected, err_msg=name, strict=True)


def test_predict_takes_generators_targets_steps_and_callbacks(model):
    seen = []
    callback = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda batch, logs: seen.append(batch))
    found = model.predict(((EVENTS, X) for _ in range(9)), steps=2, callbacks=[callback])
    assert found["row_splits"][:, 0].tolist() == [0, 2, 5, 7, 10]
    assert seen == [0, 1]


@pytest.mark.parametrize("steps", [None, -1])
def test_predict_runs_a_generator_of_bare_inputs_to_its_end(model, steps):
    found = model.predict((EVENTS for _ in range(2)), steps=steps, verbose=0)
    assert found["row_splits"][:, 0].tolist() == [0, 2, 5, 7, 10]


def test_unsigned_inputs_are_taken_and_do_not_wrap_around(tmp_path):
    file, outputs, few_truth = filtering()
    model = load(tmp_path, file, {**outputs, "t": few_truth})
    inputs = {"x": X, "x_rowsplits": np.uint64(SPLITS), "truth": np.uint32(range(5))}
    assert model(inputs)["t"].numpy().tolist() == [[0], [2], [3]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="int32 cannot hold"):
        model({**inputs, "truth": np.full(5, 2**32 - 1, "uint32")})


def test_what_could_not_be_loaded_as_asked_is_refused(tmp_path):
    file, outputs, _ = filtering()
    model = load(tmp_path, file, {"y": file.layer("ElementScaling", "same", outputs["y"], {"scales": [[1]]})})
    with pytest.raises(FormatError, match=r"Save it as \.keras"):
        model.save(tmp_path / "again.h5")
    with pytest.raises(FormatError, match="stand-in for 'LLFillSpace'"):
        weightsvc.load_model(weightsvc.save(model, "net"), custom_objects={"LLFillSpace": Shift})


def test_training_is_refused_unless_the_model_is_frozen(tmp_path):
    file, outputs, _ = filtering()
    model = load(tmp_path, file, outputs)
    with pytest.raises(FormatError, match=r"cannot train as in HGCalML.*training=False"):
        model(EVENTS, training=True)
    model.trainable = False
    np.testing.assert_array_equal(model(EVENTS, training=True)["y"], model(EVENTS)["y"])


def test_a_plain_functional_model_with_one_output(tmp_path):
    file, outputs, _ = filtering()
    assert load(tmp_path, file, [outputs["y"]], "Functional")(EVENTS).shape == (5, 1)


def test_all_that_is_not_implemented_is_named_at_once(tmp_path):
    file, outputs, _ = filtering()
    x = file.inputs[0]
    for name in ("a", "b"):
        file.layer("SoftPixelCNN", name, x)
    file.layer("Lambda", "code", x, function=["4wEAAAA=", None, None])
    file.layer("ProcessFeatures", "old", x, newformat=False)
    file.layer("GroupScoreFromEdgeScores", "later", [x, x], den_offset=0.0)
    file.layer("RaggedGravNet", "gravnet", [x, x], n_neighbours=2, n_dimensions=2, n_filters=2, sumwnorm=True)
    file.layer("Dense", "dense", x, units=1, activation="hard_sigmoid", keywords={"training": True})
    file.layer("SlicingOpLambda", "slice", x, keywords={"slice_spec": ["x", 0, 0]})
    with pytest.raises(FormatError) as refusal:
        load(tmp_path, file, outputs, "RobustModel")
    for fault in (
        *(
            "class RobustModel",
            "class SoftPixelCNN, in 'a', 'b'",
            "class Lambda",
            "newformat=False",
            "den_offset=0.0",
        ),
        *(
            "sumwnorm=True",
            "without n_propagate",
            "'hard_sigmoid'",
            "training=True",
            "slice_spec=['x', 0, 0]",
        ),
    ):
        assert fault in str(refusal.value)


def test_a_variant_with_further_inputs_is_refused(tmp_path):
    file, _, _ = filtering()
    with pytest.raises(FormatError, match="cannot call the RecalcDistances 'far'"):
        load(tmp_path, file, {"y": file.layer("RecalcDistances", "far", [file.inputs[0]] * 3)})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, "has the weights 'scales', but the file has none"),
        ({"scales": [[1]], "shift": [[1]]}, "has no place for 'it/shift'"),
        ({"scales": [[1, 2]]}, r"needs the shape \(1, 1\)"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, weights, message):
    file = HgcalmlFile()
    with pytest.raises(MismatchError, match=message):
        load(tmp_path, file, {"y": file.layer("ElementScaling", "it", file.input("x", [1]), weights)})


class ScalarMultiply(keras.layers.Layer):
    def __init__(self, factor, **keywords):
        super().__init__(**keywords)
        self.factor = factor

    def call(self, x):
        return x * self.factor + 1


class Shift(keras.layers.Layer):
    def build(self, shape):
        self.by = self.add_weight(shape=(1,))

    def call(self, x):
        return x + self.by


def test_custom_objects_win_and_are_saved_as_themselves(tmp_path):
    file, outputs, _ = filtering()
    outputs["y"] = file.layer("ElementScaling", "same", outputs["y"], {"scales": [[1]]})
    ours = weightsvc.save(load(tmp_path, file, outputs), "ours")
    own = {"ScalarMultiply": ScalarMultiply, "Shift": Shift}
    assert weightsvc.load_model(ours, custom_objects=own)(EVENTS)["y"][0, 0] == 7
    shifted = file.layer("Shift", "shift", outputs["y"], {"Variable": [10], "shift_time": 0}, dynamic=False)
    theirs = weightsvc.save(model := load(tmp_path, file, {"y": shifted}, custom_objects=own), "theirs")
    assert (
        model(EVENTS)["y"][0, 0] == weightsvc.load_model(theirs, custom_objects=own)(EVENTS)["y"][0, 0] == 17
    )
    with pytest.raises(FormatError, match="ScalarMultiply"):
        weightsvc.load_model(theirs, custom_objects={"Shift": Shift})


@pytest.fixture(scope="module")
def dec13():
    return weightsvc.load_model(shared_path("checkpoints/hgcalml-gravnet/Dec13_model_renewed.h5"))


@pytest.fixture(scope="module")
def recorded():
    with np.load(shared_path("gnn/dec13_whole.npz")) as arrays:
        return dict(arrays)


def events_of(recorded):
    return {name: recorded[f"in/{name}"] for name in ("recHitFeatures", "recHitFeatures_rowsplits")}


def assert_as_recorded(outputs, recorded):
    # The model magnifies rounding: one step of float32 in its input moves the original by 1.5e-2.
    assert {f"out/{name}" for name in outputs} == {key for key in recorded if key.startswith("out/")}
    is_kept = recorded["out/pred_ccoords"][:, 0] != 100
    for name, seen in outputs.items():
        expected = recorded[f"out/{name}"]
        largest = np.abs(expected[is_kept] if name == "pred_ccoords" else expected).max()
        np.testing.assert_allclose(seen, expected, rtol=0, atol=0 if name == "row_splits" else 2e-2 * largest)


def test_each_layer_of_dec13_on_its_recorded_inputs(dec13, recorded):
    with h5py.File(shared_path("checkpoints/hgcalml-gravnet/Dec13_model_renewed.h5")) as file:
        entries = json.loads(file.attrs["model_config"])["config"]["layers"]
    values, compared = {(key[3:], 0): value for key, value in recorded.items() if key.startswith("in/")}, 0

    def arguments(node):
        return (
            tf.constant(values[node[0], node[2]]) if isinstance(node[0], str) else list(map(arguments, node))
        )

    for entry in (entry for entry in entries if entry["inbound_nodes"]):
        name, inputs = entry["name"], arguments(entry["inbound_nodes"][0])
        inputs = inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
        for number, seen in enumerate(map(np.asarray, tf.nest.flatten(dec13.get_layer(name)(inputs)))):
            values[name, number] = expected = recorded.get(f"layer/{name}/{number}", seen)
            compared += expected is not seen
            if entry["class_name"] == "RaggedGravNet" and number == 2:
                # The original settles a tie for the last place otherwise, so compare how far they are.
                coords = values[name, 1]
                seen, expected = (
                    np.square(coords[at] - coords[:, None]).sum(2) * (at >= 0) for at in (seen, expected)
                )
            # The original does not sort its neighbours.
            if entry["class_name"] in ("KNN", "RaggedGravNet") and seen.shape[1] in (25, 68):
                seen, expected = np.sort(seen), np.sort(expected)
            allowed = 1e-5 * np.abs(expected).max() if seen.dtype.kind == "f" else 0
            np.testing.assert_allclose(seen, expected, rtol=0, atol=allowed, err_msg=name, strict=True)
    assert compared == sum(key.startswith("layer/") for key in recorded)


def test_dec13_eagerly_with_its_near_ties_settled_as_recorded(dec13, recorded, monkeypatch):
    """Which of two near neighbours or scores comes first depends on how a CPU rounds TensorFlow's matmul."""

    def settled(name, call, inputs):
        outputs = list(call(inputs))
        for number, ours in enumerate(outputs):
            if ours.dtype.is_integer:
                outputs[number] = tf.constant(recorded[f"layer/{name}/{number}"])
                assert np.count_nonzero(ours != outputs[number]) < 10
        return tuple(outputs)

    for layer in map(dec13.get_layer, ("sort_and_select_neighbours", "neighbour_groups")):
        monkeypatch.setattr(layer, "call", functools.partial(settled, layer.name, layer.call))
    assert_as_recorded(dec13(events_of(recorded)), recorded)


def test_dec13_in_one_graph_for_events_of_any_size(dec13, recorded):
    signature = {
        "recHitFeatures": tf.TensorSpec([None, 10]),
        "recHitFeatures_rowsplits": tf.TensorSpec([None, 1], tf.int64),
    }
    traced = tf.function(dec13, autograph=False).get_concrete_function(signature)
    kinds = {op.type for op in traced.graph.get_operations()}
    assert kinds >= {"WeightsvcSelectKnn", "WeightsvcAccumulateKnn", "WeightsvcLocalGroup"}
    assert_as_recorded(traced(events_of(recorded)), recorded)
    for run in (dec13, traced):
        for splits in ([0], [0, 0], [0, 0, 1, 1, 30]):
            outputs = run(
                {
                    "recHitFeatures": recorded["in/recHitFeatures"][: splits[-1]],
                    "recHitFeatures_rowsplits": np.c_[splits],
                }
            )
            assert outputs["pred_ccoords"].shape == (splits[-1], 3)
            assert all(np.isfinite(value).all() for value in outputs.values())


@pytest.mark.slow
def test_dec13_survives_save_load_and_verify(dec13, recorded):
    version = weightsvc.save(dec13, "dec13", probe=events_of(recorded))
    again = weightsvc.load_model(version)
    np.testing.assert_array_equal(
        again(events_of(recorded))["pred_beta"], dec13(events_of(recorded))["pred_beta"]
    )
    assert weightsvc.verify(again, version).ok


@pytest.mark.slow
def test_dec13_predicts_a_dataset(dec13, recorded):
    outputs = dec13.predict(dataset_of(list(Events(events_of(recorded)).batches(1))), verbose=0)
    assert outputs["row_splits"].ravel().tolist() == [0, 420, 800]
    assert_as_recorded(outputs, recorded)


@pytest.mark.slow
def test_dec13_is_served_without_weightsvc(dec13, recorded, tmp_path):
    events = events_of(recorded)
    dec13.predict(events)
    specs = {name: tf.TensorSpec([None, array.shape[1]], array.dtype, name) for name, array in events.items()}
    with weightsvc.ops.using("tensorflow"):
        dec13.export(tmp_path / "served", input_signature=[specs], verbose=False)
    assert_as_recorded(serve_without_weightsvc(tmp_path / "served", events), recorded)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_dec13_from_its_file_to_showers(recorded, server, tmp_path):
    ref = f"{server.url}/dec13:prod"
    run_command("push", shared_path("checkpoints/hgcalml-gravnet/Dec13_model_renewed.h5"), ref)
    np.savez(tmp_path / "event.npz", **events_of(recorded), run_number=7)
    run_command("run", ref, tmp_path / "event.npz", "-o", tmp_path / "out.npz", "--batch-size", 1)
    with np.load(tmp_path / "out.npz") as out:
        assert_as_recorded(dict(out), recorded)
        showers = weightsvc.ops.condense(
            out["pred_ccoords"], out["pred_beta"], out["row_splits"], radius=0.5, min_beta=0.1
        )
    np.testing.assert_array_equal(showers, np.maximum(recorded["condensates_plain/asso"], -1))
