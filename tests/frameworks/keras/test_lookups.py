"""Vocabularies, idf weights and bin boundaries: weights are never put behind other ones than their own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.crossed import crossed
from weightsvc import MismatchError, Vocabulary

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
]
WORDS = tf.constant([["cat"], ["dog"], ["eel"]])
PETS, FLIPPED, FISH = ["cat", "dog"], ["dog", "cat"], ["eel", "cod"]
NUMBERS = np.float32([[0], [1], [2], [3], [4], [5]])
LIBRARIES = {"keras": keras, "tf_keras": tf_keras}


def adapted(layer, data):
    if data is not None:
        layer.adapt(data)
    return layer


def by_count(tokens):
    """Return data from which `adapt` learns the tokens in this order."""
    return tokens and [token for count, token in enumerate(reversed(tokens), 1) for _ in range(count)]


def stacked(library, first, dtype="string"):
    rest = [library.layers.Embedding(9, 2, name="table"), library.layers.Dense(9, name="head")]
    return library.Sequential([library.Input((1,), dtype=dtype), first, *rest], name="net")


def text(library, tokens):
    layer = library.layers.TextVectorization(output_sequence_length=1, name="first")
    return stacked(library, adapted(layer, by_count(tokens)))


def strings(library, tokens):
    # tf-keras cannot write a .keras file of a vocabulary that was given as an array.
    given = np.array(tokens) if library is keras else tokens
    return stacked(library, library.layers.StringLookup(vocabulary=given, name="first"))


def integers(library, tokens):
    data = by_count(tokens and [ord(token[0]) for token in tokens])
    return stacked(library, adapted(library.layers.IntegerLookup(name="first"), data), "int64")


def bins(library, tokens):
    boundaries = (0.1, 2.0) if tokens == PETS else (0.1, 3.0)
    return stacked(library, library.layers.Discretization(boundaries, name="first"), "float32")


def adapted_bins(library, tokens):
    layer = library.layers.Discretization(num_bins=3, name="first")
    return stacked(library, adapted(layer, tokens and NUMBERS + (tokens != PETS)), "float32")


def weighted(library, documents):
    layer = library.layers.TextVectorization(4, output_mode="tf_idf", pad_to_max_tokens=True, name="first")
    inputs = library.Input((1,), dtype="string")
    return library.Sequential([inputs, adapted(layer, documents), library.layers.Dense(2, name="head")])


def stored(model, writer, folder):
    if writer == "version":
        return weightsvc.save(model, "net")
    path = str(folder / f"model.{writer}")
    if writer == "ckpt":
        return tf.train.Checkpoint(model).write(path)
    if writer == "saved_model" and isinstance(model, keras.Model):
        model.export(path, verbose=False)
    elif writer == "weights.h5":
        model.save_weights(path)
    else:
        model.save(path)
    return path


def assert_refused(model, source, match, **options):
    before = model.get_weights()
    with pytest.raises(MismatchError, match=match):
        weightsvc.restore(model, source, **options)
    np.testing.assert_equal(model.get_weights(), before)


def assert_only_the_same_is_restored(build, library, writer, folder):
    trained, same = build(library, PETS), build(library, PETS)
    source = stored(trained, writer, folder)
    weightsvc.restore(same, source)
    np.testing.assert_array_equal(same.get_layer("table").embeddings, trained.get_layer("table").embeddings)
    assert_refused(build(library, FLIPPED), source, "table/embeddings .* of 'first'; give that layer")


@pytest.mark.parametrize(
    ("build", "library", "writer"), crossed([strings, text, integers, bins], LIBRARIES, ["version", "keras"])
)
@pytest.mark.slow
def test_other_contents_are_refused(build, library, writer, tmp_path):
    assert_only_the_same_is_restored(build, LIBRARIES[library], writer, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "library", "writer"),
    [
        (strings, keras, "h5"),
        (bins, tf_keras, "h5"),
        (strings, tf_keras, "saved_model"),
        (adapted_bins, keras, "keras"),
        (text, tf_keras, "saved_model"),
        (integers, tf_keras, "saved_model"),
        (text, keras, "saved_model"),
    ],
)
def test_any_file_that_holds_the_contents_is_compared(build, library, writer, tmp_path):
    assert_only_the_same_is_restored(build, library, writer, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "inputs"), [(text, WORDS), (adapted_bins, NUMBERS)])
def test_a_saved_model_fills_an_empty_lookup(build, inputs, tmp_path):
    source = stored(trained := build(tf_keras, PETS), "saved_model", tmp_path)
    weightsvc.restore(empty := build(tf_keras, None), source)
    np.testing.assert_array_equal(empty(inputs), trained(inputs))


def test_a_doubt_is_about_the_table_alone_and_is_settled_by_naming_it():
    trained, model = strings(keras, PETS), strings(keras, FLIPPED)
    saved = weightsvc.save(trained, "net")
    assert list(weightsvc.restore(model, saved, strict=False).mismatched) == ["table/embeddings"]
    for scope in ({"head": "head"}, {"": "", "table": None}, {"table": "table"}):
        weightsvc.restore(model, saved, scope)
    assert_refused(model, saved, "another vocabulary", scope=lambda name: name)
    moves = Vocabulary(*([*each.layers[0].get_vocabulary(), *"abcdef"] for each in (trained, model)))
    weightsvc.restore(model, saved, resize={"table/*": moves})
    np.testing.assert_array_equal(model(WORDS), trained(WORDS))


@pytest.mark.slow
def test_overlap_for_all_variables_settles_no_doubt_about_a_vocabulary():
    saved = weightsvc.save(trained := strings(keras, PETS), "net")
    everything = {"*": "overlap"}
    assert_refused(strings(keras, FLIPPED), saved, "(?s)another vocabulary.*lines above", resize=everything)
    weightsvc.restore(strings(keras, FLIPPED), saved, resize={"table/*": "overlap"})
    weightsvc.restore(grown := strings(keras, PETS + FISH), saved, resize=everything)
    np.testing.assert_array_equal(grown(WORDS[:2]), trained(WORDS[:2]))


@pytest.mark.slow
def test_an_empty_lookup_is_filled_before_a_table_that_is_widened():
    def build(tokens, width):
        first = adapted(keras.layers.StringLookup(name="first"), by_count(tokens))
        table = keras.layers.Embedding(3, width, name="table")
        return keras.Sequential([keras.Input((1,), dtype="string"), first, table])

    saved = weightsvc.save(trained := build(PETS, 2), "net")
    weightsvc.restore(wider := build(None, 4), saved, resize={"table/*": "overlap"})
    np.testing.assert_array_equal(wider(WORDS)[..., :2], trained(WORDS))


def two_towers(library, left, right, *, is_built_backwards=False):
    sides = [("left", left), ("right", right)]
    lookups = {
        side: library.layers.StringLookup(vocabulary=tokens)
        for side, tokens in (sides[::-1] if is_built_backwards else sides)
    }
    words = library.Input((1,), dtype="string")
    rows = [library.layers.Embedding(3, 2, name=side)(lookups[side](words)) for side, _ in sides]
    return library.Model(words, rows[::-1] if is_built_backwards else rows)


@pytest.mark.parametrize(("library", "writer"), crossed(LIBRARIES, ["version", "keras"]))
def test_lookups_without_names_go_by_the_table_that_they_feed(library, writer, tmp_path):
    library = LIBRARIES[library]
    source = stored(two_towers(library, PETS, FISH), writer, tmp_path)
    weightsvc.restore(two_towers(library, PETS, FISH, is_built_backwards=True), source)
    assert_refused(two_towers(library, FISH, PETS), source, "(?s)left/embeddings.*right/embeddings")
    report = weightsvc.restore(two_towers(library, PETS, FLIPPED), source, strict=False)
    assert list(report.mismatched) == ["right/embeddings"]


def test_vectors_that_are_joined_keep_their_order():
    def build(*vocabularies):
        words = keras.Input((1,), dtype="string")
        lookups = [
            keras.layers.StringLookup(vocabulary=each, output_mode="multi_hot") for each in vocabularies
        ]
        joined = keras.ops.cast(keras.ops.concatenate([lookup(words) for lookup in lookups], 1), "float32")
        return keras.Model(words, keras.layers.Dense(2, name="head")(joined))

    saved = weightsvc.save(build(PETS, FISH), "net")
    weightsvc.restore(build(PETS, FISH), saved)
    assert_refused(build(FISH, PETS), saved, "head/kernel")


def test_a_lookup_that_names_the_outputs_bears_on_the_head():
    def build(labels):
        inputs = keras.Input((3,))
        logits = keras.layers.Dense(3, name="head")(keras.layers.Dense(3, name="body")(inputs))
        names = keras.layers.StringLookup(vocabulary=labels, invert=True)(keras.ops.argmax(logits, -1))
        return keras.Model(inputs, names)

    report = weightsvc.restore(build(FLIPPED), weightsvc.save(build(PETS), "net"), strict=False)
    assert list(report.mismatched) == ["head/kernel", "head/bias"]


class Towers(keras.Model):
    def __init__(self, left=None, right=None, **options):
        super().__init__(**options)
        self.users, self.items = (adapted(keras.layers.StringLookup(), by_count(x)) for x in (left, right))
        self.left, self.right = (keras.layers.Embedding(3, 4, name=name) for name in ("left", "right"))
        self.head = keras.layers.Dense(4, name="head")
        for layer in (self.left, self.right, self.head):
            layer.build((1, 4))
        self.built = True

    def call(self, words):
        return self.head(self.left(self.users(words)) * self.right(self.items(words)))


@pytest.mark.parametrize("writer", ["version", "keras"])
@pytest.mark.slow
def test_a_subclassed_model_is_compared_too(writer, tmp_path):
    source = stored(trained := Towers(PETS, FISH), writer, tmp_path)
    assert_refused(swapped := Towers(FISH, PETS), source, "another vocabulary")
    weightsvc.restore(swapped, source, {"head": "head"})
    moves = Vocabulary(["[UNK]", *PETS], ["[UNK]", *FLIPPED])
    weightsvc.restore(moved := Towers(FLIPPED, FISH), source, resize={"left/*": moves})
    weightsvc.restore(empty := Towers(), source)
    for model in (moved, empty):
        np.testing.assert_array_equal(model(WORDS), trained(WORDS))


class WideAndDeep(keras.Model):
    def __init__(self, items):
        super().__init__()
        self.users = keras.layers.StringLookup(vocabulary=PETS + FISH, name="users")
        self.items = keras.layers.StringLookup(vocabulary=items, name="items")
        self.by_user = keras.layers.Embedding(5, 2, name="by_user")
        self.wide, self.deep = (keras.layers.Embedding(3, 2, name=name) for name in ("wide", "deep"))
        self(WORDS)

    def call(self, words):
        return self.by_user(self.users(words)) * self.deep(self.items(words)) + self.wide(self.items(words))


@pytest.mark.slow
def test_the_tables_of_a_subclassed_model_are_told_apart_by_their_sizes():
    saved = weightsvc.save(trained := WideAndDeep(PETS), "net")
    model = WideAndDeep(FLIPPED)
    report = weightsvc.restore(model, saved, strict=False)
    assert set(report.mismatched) == {"wide/embeddings", "deep/embeddings"}
    moves = Vocabulary(["[UNK]", *PETS], ["[UNK]", *FLIPPED])
    assert_refused(model, saved, "wide/embeddings", resize={"deep/*": moves})
    weightsvc.restore(model, saved, resize={"deep/*": moves, "wide/*": moves})
    np.testing.assert_array_equal(model(WORDS), trained(WORDS))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_a_module_keeps_the_lookups_of_its_layers(library):
    def holder(tokens):
        return tf.train.Checkpoint(model=text(LIBRARIES[library], tokens))

    saved = weightsvc.save(trained := holder(PETS), "net")
    with pytest.raises(MismatchError, match="another vocabulary"):
        weightsvc.restore(holder(FLIPPED), saved)
    weightsvc.restore(empty := holder(None), saved)
    np.testing.assert_array_equal(empty.model(WORDS), trained.model(WORDS))


@pytest.mark.parametrize(
    ("build", "library", "writer"), crossed([text, integers, adapted_bins], LIBRARIES, ["version", "keras"])
)
@pytest.mark.slow
def test_an_empty_lookup_gets_the_stored_contents(build, library, writer, tmp_path):
    trained, empty = build(LIBRARIES[library], PETS), build(LIBRARIES[library], None)
    source = stored(trained, writer, tmp_path)
    inputs = {text: WORDS, integers: np.array([[99], [100], [101]]), adapted_bins: NUMBERS}[build]
    weightsvc.restore(empty, source)
    np.testing.assert_array_equal(empty(inputs), trained(inputs))
    if writer == "version":
        np.testing.assert_array_equal(weightsvc.load_model(source)(inputs), trained(inputs))


@pytest.mark.slow
def test_an_empty_lookup_is_left_by_a_dry_run_and_refused_if_it_has_no_room():
    saved = weightsvc.save(text(keras, PETS), "net")
    weightsvc.restore(empty := text(keras, None), saved, dry_run=True)
    assert empty.layers[0].vocabulary_size() == 2
    assert_refused(stacked(keras, keras.layers.TextVectorization(3, name="first")), saved, "vocabulary")


@pytest.mark.filterwarnings("ignore:.*holds no vocabulary")
@pytest.mark.parametrize(
    ("library", "writer"), crossed(LIBRARIES, ["version", "keras", "weights.h5", "ckpt"])
)
@pytest.mark.slow
def test_idf_weights_are_restored(library, writer, tmp_path):
    trained = weighted(LIBRARIES[library], ["cat cat cat dog", "cat dog"])
    source = stored(trained, writer, tmp_path)
    models = [weighted(LIBRARIES[library], ["cat cat", "cat", "dog", "cat"])]
    models[0].predict_on_batch(WORDS)
    if writer in ("version", "keras"):
        assert_refused(models[0], source, "head/kernel", scope={"": "", "first": None})
        models.append(weighted(LIBRARIES[library], None))
    for model in models:
        weightsvc.restore(model, source)
        np.testing.assert_allclose(model.predict_on_batch(WORDS), trained(WORDS), rtol=1e-6)


@pytest.mark.parametrize(("build", "writer"), crossed([text, adapted_bins], ["weights.h5", "ckpt"]))
@pytest.mark.slow
def test_a_file_that_cannot_tell_gives_a_warning(build, writer, tmp_path):
    model = build(keras, PETS)
    source = stored(model, writer, tmp_path)
    with pytest.warns(UserWarning, match="holds no (vocabulary|bin boundaries) for 'first'"):
        weightsvc.restore(model, source)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_a_version_from_before_lookups_were_listed_is_compared(library, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("weightsvc._frameworks.keras.framework.lookups_to_save", lambda _: {})
        saved = weightsvc.save(text(LIBRARIES[library], PETS), "net")
    weightsvc.restore(text(LIBRARIES[library], PETS), saved)
    assert_refused(text(LIBRARIES[library], FLIPPED), saved, "another vocabulary")
