"""A restore into a model that differs from its source gives the right values, or raises and changes nothing.

Each layer has a role, which neither side knows of. A layer of the model is meant to get the weights of the
source's layer with the same role, and one with a new role is meant to keep its own.
"""

import ast
import itertools
import random
from collections import Counter
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tf_keras

import weightsvc
from tests.frameworks.keras.generated import SOURCES, restart_automatic_names
from tests.frameworks.models import randomised

pytestmark = pytest.mark.filterwarnings("ignore")

# The other sources hold no vocabulary, so they can only warn of it.
WITH_VOCABULARY = (".keras", ".h5", "version")


class Design(NamedTuple):
    """A chain of layers. Most have equal shapes, so that a mistake would fit."""

    # The roles in the order of use. "dense" or "norm" comes first in each, and "dense_head" is narrower.
    roles: tuple[str, ...]
    # The roles in the order in which their layers are made. Some may be made and not used.
    made: tuple[str, ...]
    # The roles whose layers are named after them. Keras numbers the others.
    named: frozenset[str]
    # The roles that lie in a model of their own, where the first of them is, and its name.
    nested: frozenset[str]
    inner_name: str | None
    is_functional: bool
    # If there are any, the chain begins with a lookup of these tokens and an embedding.
    tokens: tuple[int, ...]
    # How many layers of each class the process has made before.
    made_before: int = 0


def design_of(rng):
    roles = [f"dense_{letter}" for letter in "abcd"[: rng.randint(2, 4)]]
    roles += [f"norm_{letter}" for letter in "ab"[: rng.randint(0, 2)]]
    rng.shuffle(roles)
    first = rng.randrange(len(roles))
    nested = roles[first : first + rng.choice([0, 0, 2, 3])]
    roles += ["dense_head"] * rng.randint(0, 1)
    share_named = rng.choice([0, 0, 0.4, 1])
    named = [role for role in (*roles, "dense_new") if rng.random() < share_named]
    inner_name = rng.choice([None, "inner"])
    is_functional = rng.random() < 0.5
    tokens = rng.choice([(), (7, 8, 9)])
    return Design(
        tuple(roles), tuple(roles), frozenset(named), frozenset(nested), inner_name, is_functional, tokens
    )


def renumbered(design, rng):
    return design._replace(made_before=rng.choice([1, 1, 2, 9]))


def with_a_layer_fewer(design, rng):
    dropped = rng.choice(design.roles)
    return design._replace(roles=tuple(role for role in design.roles if role != dropped))


def rebuilt_with_a_layer_fewer(design, rng):
    smaller = with_a_layer_fewer(design, rng)
    return renumbered(smaller._replace(made=smaller.roles), rng)


def with_a_layer_more(design, rng):
    roles = list(design.roles)
    roles.insert(rng.randint(0, len(roles) - ("dense_head" in roles)), "dense_new")
    return design._replace(roles=tuple(roles), made=(*design.made, "dense_new"))


def rebuilt_with_a_layer_more(design, rng):
    larger = with_a_layer_more(design, rng)
    return renumbered(larger._replace(made=larger.roles), rng)


def reordered(design, rng):
    siblings = [role for role in design.roles if role not in design.nested and role != "dense_head"]
    first, second = rng.sample(siblings if len(siblings) > 1 else sorted(design.nested), 2)
    return design._replace(
        roles=tuple({first: second, second: first}.get(role, role) for role in design.roles)
    )


def reordered_and_renumbered(design, rng):
    return renumbered(reordered(design, rng), rng)


def with_other_tokens(design, rng):
    return renumbered(design._replace(tokens=design.tokens[::-1]), rng)


CHANGES = [
    renumbered,
    with_a_layer_fewer,
    rebuilt_with_a_layer_fewer,
    with_a_layer_more,
    rebuilt_with_a_layer_more,
    reordered,
    reordered_and_renumbered,
    with_other_tokens,
]


def build(library, design, source=None):
    """Return a model and its layers by their roles. With a source, all but a new layer start from that."""

    def starting(role, *weights):
        if source is None or role == "dense_new":
            return {}
        return {f"{weight}_initializer": weightsvc.restore_initializer(source) for weight in weights}

    restart_automatic_names(library)
    for _ in range(design.made_before):
        library.layers.Dense(1), library.layers.LayerNormalization(), library.Sequential()
    layers = {}
    for role in design.made:
        name = role.replace("_", "") if role in design.named else None
        if role.startswith("norm"):
            layers[role] = library.layers.LayerNormalization(name=name, **starting(role, "gamma", "beta"))
        else:
            units = 2 if role == "dense_head" else 3
            layers[role] = library.layers.Dense(units, name=name, **starting(role, "kernel", "bias"))

    nested = [role for role in design.roles if role in design.nested]
    chain = []
    for role in design.roles:
        if role not in nested:
            chain.append(layers[role])
        elif role == nested[0]:
            chain.append(library.Sequential([layers[each] for each in nested], name=design.inner_name))
    used = {role: layers[role] for role in design.roles}
    if design.tokens:
        used["table"] = library.layers.Embedding(len(design.tokens) + 1, 3, **starting("table", "embeddings"))
        chain[:0] = library.layers.IntegerLookup(vocabulary=list(design.tokens)), used["table"]
    x = inputs = library.Input((3,), dtype="int64" if design.tokens else "float32")
    if design.is_functional:
        for layer in chain:
            x = layer(x)
        model = library.Model(inputs, x)
    else:
        model = library.Sequential([inputs, *chain])
    return (randomised(model) if source is None else model), used


def weights_of(layers):
    return {role: [array.tolist() for array in layer.get_weights()] for role, layer in layers.items()}


def could_not_be_known(stored, changed, library, writer):
    """Tell whether the two differ only in something that the source does not record."""
    if stored.tokens != changed.tokens:
        return writer not in WITH_VOCABULARY
    has_names = not (writer == ".weights.h5" and library is tf_keras)
    if has_names or sorted(stored.roles) != sorted(changed.roles):
        return False
    # Layers of one class have changed places.
    return any(
        [role for role in stored.roles if role.startswith(kind)]
        != [role for role in changed.roles if role.startswith(kind)]
        for kind in ("dense", "norm")
    )


def outcomes_of(library, seed, writers, folder):
    """Restore each changed model from each source. Yield the change, the mode and the outcome."""
    rng = random.Random(seed)
    design = design_of(rng)
    trained, trained_layers = build(library, design)
    sources = {}
    for writer in writers:
        (folder / writer).mkdir()
        written = SOURCES[writer](trained, folder / writer)
        sources[writer] = weightsvc.open(written.path), written.scope

    for change in CHANGES:
        changed = change(design, rng)
        model, layers = build(library, changed)
        fresh = weights_of(layers)
        meant = weights_of(trained_layers)
        if changed.tokens != design.tokens:
            # Without `resize` no rows are moved, so the table can only be left out.
            del meant["table"]
        for (writer, (source, scope)), strict in itertools.product(sources.items(), (True, False)):
            if could_not_be_known(design, changed, library, writer):
                continue
            case = f"{change.__name__}, {writer}, {strict=}:\n{design}\n{changed}"
            try:
                weightsvc.restore(model, source, scope, strict=strict)
            except weightsvc.MismatchError as error:
                assert weights_of(layers) == fresh, case
                advised = str(error).partition("scope=")[2]
                if advised and not strict:
                    weightsvc.restore(model, source, ast.literal_eval(advised), strict=False, dry_run=True)
                yield change, strict, "refused"
            else:
                assert weights_of(layers) == {role: meant.get(role, fresh[role]) for role in layers}, case
                for role, layer in layers.items():
                    layer.set_weights([np.float32(values) for values in fresh[role]])
                yield change, strict, "restored"


def check(library, seeds, writers, tmp_path):
    outcomes = Counter()
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        outcomes.update(outcomes_of(library, seed, writers, folder))
    # Refusing everything would satisfy the law too.
    assert not outcomes[renumbered, True, "refused"]
    assert outcomes[with_a_layer_fewer, True, "restored"]
    assert outcomes[with_a_layer_more, False, "restored"]


@pytest.mark.parametrize(
    ("library", "seed", "writers"),
    [(keras, 0, [".keras", "checkpoint", "version"]), (tf_keras, 5, [".weights.h5", ".h5"])],
)
def test_a_restore_is_right_or_refused(library, seed, writers, tmp_path):
    check(library, [seed], writers, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_many_restores_are_right_or_refused(library, tmp_path):
    check(library, range(12), SOURCES, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize(("seed", "writer"), list(enumerate(WITH_VOCABULARY)))
def test_the_initializer_is_right_or_refuses(library, seed, writer, tmp_path):
    rng = random.Random(seed)
    design = design_of(rng)
    trained, trained_layers = build(library, design)
    source = weightsvc.open(SOURCES[writer](trained, tmp_path).path)
    meant = weights_of(trained_layers)
    assert weights_of(build(library, design, source)[1]) == meant

    for change in CHANGES:
        changed = change(design, rng)
        try:
            _, layers = build(library, changed, source)
        except (weightsvc.MismatchError, weightsvc.NotFoundError):
            continue
        layers.pop("dense_new", None)
        case = f"{change.__name__}:\n{design}\n{changed}"
        assert changed.tokens == design.tokens, case
        assert weights_of(layers) == {role: meant[role] for role in layers}, case
