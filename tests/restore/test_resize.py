"""Warm starts that change a shape, through `restore`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsvc
from tests.frameworks.models import assert_weights, classifier, classifier_values
from tests.values import counting
from weightsvc import FormatError, MismatchError, NotFoundError, Vocabulary

OLD = counting(3, 2)
sizes = st.integers(0, 4)
tokens = st.lists(st.sampled_from("abcdefg"), unique=True)


def resized(old, shape, resize, **options):
    variable = tf.Variable(np.full(shape, -1, np.float32))
    report = weightsvc.restore({"v": variable}, {"v": old}, resize={"v": resize}, **options)
    return variable.numpy(), report


@settings(max_examples=40)
@given(st.lists(st.tuples(sizes, sizes), max_size=3))
def test_overlap_copies_the_leading_box(axes):
    old, shape = counting(*(a for a, _ in axes)), tuple(b for _, b in axes)
    expected, kept = np.full(shape, -1, np.float32), 0
    for at in set(np.ndindex(shape)) & set(np.ndindex(old.shape)):
        expected[at], kept = old[at], kept + 1
    value, report = resized(old, shape, "overlap")
    np.testing.assert_array_equal(value, expected)
    assert report.resized == ({} if shape == old.shape else {"v": (kept, value.size - kept, old.size - kept)})


@settings(max_examples=40)
@given(tokens, tokens, st.sampled_from([0, 1, -1]))
def test_a_vocabulary_moves_each_token(old, new, axis):
    rows = counting(len(old), 2)
    expected = np.reshape([rows[old.index(token)] if token in old else [-1, -1] for token in new], (-1, 2))
    rows, expected = (rows.T, expected.T) if axis else (rows, expected)
    value, report = resized(rows, expected.shape, Vocabulary(old, new, axis=axis))
    np.testing.assert_array_equal(value, expected)
    kept = len({*old} & {*new})
    assert report.resized == {"v": (2 * kept, 2 * (len(new) - kept), 2 * (len(old) - kept))}


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("has_last", [0, 1, 3])
def test_a_file_works_as_people_save_it(start, line_end, has_last, tmp_path):
    # BERT's vocabularies have tokens that Python would strip, or split lines at.
    old = ["é", " \u2028", "\x85b"]
    (path := tmp_path / "vocab.txt").write_bytes((start + line_end.join(old) + line_end * has_last).encode())
    np.testing.assert_array_equal(resized(OLD, (3, 2), Vocabulary(path, old[::-1]))[0], OLD[::-1])


@pytest.mark.parametrize(
    "new", [[b"2", b"1"], np.array([2, 1]), np.array(["2", "1"]), tf.constant(["2", "1"])]
)
def test_tokens_come_in_any_sequence(new):
    np.testing.assert_array_equal(resized(OLD, (2, 2), Vocabulary(range(3), new))[0], OLD[:0:-1])


def moved_by(old, new, folder):
    """Return the old row that each new token gets. A text stands for a file that holds it."""
    sides = []
    for name, side in (("old.txt", old), ("new.txt", new)):
        if isinstance(side, str):
            (folder / name).write_text(side, "utf-8")
        sides.append(folder / name if isinstance(side, str) else side)
    live = {"v": tf.Variable([-1, -1, -1])}
    weightsvc.restore(live, {"v": np.arange(3, dtype="int32")}, resize={"v": Vocabulary(*sides)})
    return live["v"].numpy().tolist()


@pytest.mark.parametrize(
    ("old", "new", "rows"),
    [
        ("a \nb\t\n c\n", ["c", "b", "a"], [2, 1, 0]),
        (["a", "b", "\u00e9"], "e\u0301\nb \nd \n", [2, 1, -1]),
        ("a\t0\nb\t-3.1\nc\t-1e-05\n \t\n", "a\t0\nc\t-2\nb\t-4.25\n", [0, 2, 1]),
        ("a\t3\nb\t2\n\t\t1\n", ["\t", "a", "b"], [2, 0, 1]),
        ("a\t0\nb\t1\nc\t2\n", "0\tc\n1\tb\n2\td\n", [2, 1, -1]),
        ("\n \na\n", [" ", "\t", ""], [1, -1, 0]),
        ("a\na \nb \n", ["a ", "a", "b"], [1, 0, -1]),
        (["a", "a ", "b "], ["a ", "a", "b"], [1, 0, -1]),
        ("class 1\nclass 2\nclass 3\n", "class 3\nclass 4\nclass 1\n", [2, -1, 0]),
        ("route 66\nb 52\nu 2\n", ["u 2", "b 52", "mi 5"], [2, 1, -1]),
    ],
)
def test_tokens_are_found_however_a_file_sets_them_out(old, new, rows, tmp_path):
    assert moved_by(old, new, tmp_path) == rows


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (["dog", "cat ", "eel"], ["cat", "dog", "eel"], "'cat ' and the new 'cat' differ only"),
        (["a\n", "b\n", "c"], ["a", "b", "c"], "differ only by white space"),
        ("a 9\nb 7\nc 1\n", "b 8\na 5\nc 1\n", r"old\.txt ends in a number"),
        (["a", "b", "c"], "b,8\na,5\nc,1\n", r"new\.txt ends in a number"),
        ("word,n\na,9\nb,7\n", "word,n\nb,8\na,5\n", r"old\.txt ends in a number"),
        ("a\t2\nb\t0\nc\t1\n", ["a", "b", "c"], "look like positions"),
        ("token\tcount\na\t7\nb\t5\n", ["a", "b", "c"], "has columns, but line 1"),
        ('[\n"a", "b", "c"\n]', ["a", "b", "c"], "is JSON"),
        ('"a"\n"b"\n"c"\n', ["a", "b", "c"], "no token in common"),
    ],
)
def test_tokens_whose_rows_would_be_lost_unseen_are_refused(old, new, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        moved_by(old, new, tmp_path)


def test_bad_vocabularies_are_named(tmp_path):
    (path := tmp_path / "vocab.txt").write_text("a\nb\na\n")
    with pytest.raises(FormatError, match=r"'a' appears twice in .*vocab\.txt, at lines 1 and 3"):
        Vocabulary(path, ["a"])
    path.write_bytes("a\nb".encode("utf-16"))
    with pytest.raises(FormatError, match="not UTF-8"):
        Vocabulary(["a"], path)
    with pytest.raises(NotFoundError, match=r"absent\.txt"):
        Vocabulary("absent.txt", ["a"])
    with pytest.raises(FormatError, match="is no path"):
        Vocabulary("a\0b", ["a"])
    for odd in ({"a": 1, "b": 0}, np.array("a"), np.array([["a"]])):
        with pytest.raises(FormatError, match="tokens in order"):
            Vocabulary(odd, ["a"])


@pytest.mark.parametrize(
    ("shape", "resize", "message"),
    [
        (
            (2, 2),
            Vocabulary(["a", "b"], ["b", "a"]),
            "old vocabulary has 2 tokens, but the length of axis 0 is 3",
        ),
        ((2, 2), Vocabulary(range(3), range(4)), "new vocabulary has 4 tokens"),
        ((3, 5), Vocabulary(range(3), range(3)), "changes only axis 0"),
        ((3, 2), Vocabulary(range(3), range(3), axis=2), "no axis 2"),
        ((6,), "overlap", "number of axes"),
    ],
)
def test_what_does_not_fit_is_named(shape, resize, message):
    with pytest.raises(MismatchError, match=message):
        resized(OLD, shape, resize)


@pytest.mark.parametrize(
    ("resize", "message"),
    [("overlap", "must map globs"), ({"head/*": "pad"}, "not 'pad'"), ({"tail": "overlap"}, "tail")],
)
def test_bad_arguments_are_named(resize, message):
    with pytest.raises(weightsvc.WeightsvcError, match=message):
        weightsvc.restore(classifier(), classifier_values(), resize=resize)


def test_resizing_follows_a_layout_and_a_cast():
    value, _ = resized(OLD.T.astype(np.float64), (4, 2), "overlap", layouts={"v": "o i -> i o"}, cast=True)
    np.testing.assert_array_equal(value, [*OLD, [-1, -1]])


def test_a_head_grows_and_the_report_says_so():
    model, values = classifier(5), classifier_values()
    before = model.get_layer("head").kernel.numpy()
    report = weightsvc.restore(model, values, resize={"head/*": "overlap"})
    np.testing.assert_array_equal(
        model.get_layer("head").kernel, np.hstack([values["head/kernel"], before[:, 2:]])
    )
    assert report.resized == {"head/kernel": (6, 9, 0), "head/bias": (2, 3, 0)}
    assert "(6 kept, 9 new, 0 dropped)" in str(report)


def test_words_keep_their_embeddings_under_a_new_lookup():
    def build(words):
        stack = [
            keras.layers.StringLookup(vocabulary=words),
            keras.layers.Embedding(len(words) + 1, 2, name="table"),
        ]
        return keras.Sequential([keras.Input((), dtype="string"), *stack])

    old, new = build(["cat", "dog"]), build(["eel", "dog", "cat"])
    moves = Vocabulary(old.layers[0].get_vocabulary(), new.layers[0].get_vocabulary())
    weightsvc.restore(new, weightsvc.save(old, "net"), resize={"table/*": moves})
    words = tf.constant(["cat", "dog", "fox"])
    np.testing.assert_array_equal(new(words), old(words))


def test_none_in_a_scope_leaves_that_part_alone():
    model, values = classifier(5), classifier_values()
    head = model.get_layer("head").get_weights()
    report = weightsvc.restore(model, values, {"": "", "head": None})
    assert report.skipped == ["head/kernel", "head/bias"]
    assert_weights(model, [*list(values.values())[:4], *head])
