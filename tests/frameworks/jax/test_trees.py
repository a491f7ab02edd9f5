import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import only_with
from tests.frameworks.watched import Watched
from tests.values import assert_same, counting
from weightsvc import Checkpoint, FormatError, MismatchError, restore_tree

only_with("jax")

import flax
import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def over(shape, *axes):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")[: len(shape)]), PartitionSpec(*axes))


def assert_equal(tree, other):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else jnp.asarray(leaf))

    for ours, theirs in zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=True):
        assert_same(plain(ours), plain(theirs))


@pytest.mark.parametrize("is_abstract", [False, True])
def test_four_devices_into_two_with_each_slice_read_once(is_abstract):
    table = counting(8, 6)
    saved = weightsvc.save({"table": jax.device_put(table, over((2, 2), "x", "y"))}, "net")
    assert saved["table"].parts == [((row, column), (4, 3)) for row in (0, 4) for column in (0, 3)]
    for sharding in (over((2,), None, "x"), over((2, 2), None, "y")):
        like = jax.ShapeDtypeStruct((8, 6), "float32", sharding=sharding)
        tree = {"table": like if is_abstract else jax.device_put(0 * table, sharding)}
        new, _ = restore_tree(tree, Checkpoint(reader := Watched(saved)))
        assert reader.selections == [(range(8), range(3)), (range(8), range(3, 6))]
        assert new["table"].sharding == sharding
        assert_same(np.asarray(new["table"]), table)
        assert len(weightsvc.save(new, "net")["table"].parts) == 2


def test_a_leaf_that_was_free_to_move_stays_so():
    new, _ = restore_tree({"w": jnp.zeros(4)}, {"w": counting(4)})
    assert (new["w"] + jax.device_put(counting(4), over((4,), "x"))).tolist() == [0, 2, 4, 6]


def test_an_abstract_mesh_needs_its_devices():
    sharding = over((2,), "x")
    abstract = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    tree = {"w": jax.ShapeDtypeStruct((4,), "float32", sharding=abstract)}
    with pytest.raises(FormatError, match=r"jax\.set_mesh"):
        restore_tree(tree, {"w": counting(4)})
    with jax.set_mesh(sharding.mesh):
        assert restore_tree(tree, {"w": counting(4)})[0]["w"].sharding == sharding


def test_a_train_state_resumes():
    def start(seed=0):
        return TrainState.create(apply_fn=None, params=layer.init(jax.random.key(seed), x), tx=adam)

    @jax.jit
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: layer.apply(p, x).sum())(state.params))

    layer, x, adam = linen.Dense(3), jnp.ones((1, 2)), optax.adam(0.1)
    for state in (start(), step(start()), jax.device_get(step(start()))):
        saved = weightsvc.save(state, "net")
        assert {"step", "params/params/kernel", "opt_state/0/mu/params/bias"} < set(saved)
        for fresh in (start(1), jax.eval_shape(start), step(start(1))):
            assert_equal(step(restore_tree(fresh, saved)[0]), step(state))


def test_each_leaf_comes_back_as_what_it_was():
    def tree(n):
        keys = {
            "key": jax.random.key(n, impl="rbg"),
            "old": jax.random.PRNGKey(n),
            "weak": jnp.asarray(n + 0.5),
        }
        host = [np.full(2, n + 0.1), np.int8(n), n << 40, n + 0.1, bool(n), str(n)]
        return {"activation": jax.nn.relu, "host": host, "jax": keys, "none": None}

    original = tree(1)
    new, _ = restore_tree(tree(0), weightsvc.save(original, "net"))
    assert repr(new) == repr(original)
    assert list(map(type, new["host"])) == list(map(type, original["host"]))


def test_sharded_and_abstract_keys():
    keys = jax.device_put(jax.random.split(jax.random.key(1), 4), over((4,), "x"))
    saved = weightsvc.save({"keys": keys}, "net")
    assert (saved["keys"].shape, len(saved["keys"].parts)) == ((4, 2), 4)
    new, _ = restore_tree({"keys": jax.ShapeDtypeStruct((4,), keys.dtype, sharding=over((2,), "x"))}, saved)
    assert (new["keys"].dtype, len(new["keys"].devices())) == (keys.dtype, 2)
    assert_equal(new, {"keys": keys})


class Net(nnx.Module):
    def __init__(self, seed, bias=True):
        rngs = nnx.Rngs(seed)
        self.first = self.second = nnx.Linear(2, 2, use_bias=bias, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def test_nnx_modules_and_their_states_have_the_same_names_and_keep_their_ties():
    original = Net(1)
    saved, of_state = weightsvc.save(original, "net"), weightsvc.save(nnx.state(original), "net")
    assert (
        list(saved)
        == list(of_state)
        == ["dropout/rngs/count", "dropout/rngs/key", "first/bias", "first/kernel"]
    )
    for source in (saved, of_state):
        for fresh in (Net(0), nnx.eval_shape(lambda: Net(0))):
            new, _ = restore_tree(fresh, source)
            assert new.first.kernel is new.second.kernel
            assert_equal(nnx.state(new), nnx.state(original))
    state, _ = restore_tree(nnx.state(fresh := Net(0)), saved)
    assert_equal(fresh, Net(0))
    nnx.update(fresh, state)
    assert_equal(fresh, original)


def test_the_files_of_orbax_and_of_flax_restore(tmp_path):
    import orbax.checkpoint

    state = nnx.state(Net(1), nnx.Param)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
    assert_equal(restore_tree(nnx.state(Net(0), nnx.Param), tmp_path / "orbax")[0], state)
    with pytest.raises(MismatchError, match=r"left over .* 'first/bias/value'"):
        restore_tree(nnx.state(Net(0, bias=False), nnx.Param), tmp_path / "orbax")

    layer = linen.Dense(2, kernel_init=linen.with_partitioning(linen.initializers.normal(), (None, None)))
    fresh, stored = (flax.core.freeze(layer.init(jax.random.key(n), jnp.ones(2))) for n in (0, 1))
    (tmp_path / "flax.msgpack").write_bytes(flax.serialization.to_bytes(stored))
    new, _ = restore_tree(fresh, tmp_path / "flax.msgpack")
    assert jax.tree.structure(new) == jax.tree.structure(stored)
    assert_equal(new, stored)


def test_nothing_is_narrowed_without_a_word():
    wide = {"w": np.full(2, 0.1)}
    with pytest.raises(MismatchError, match="cast=True"):
        restore_tree({"w": jnp.zeros(2)}, wide)
    tree = {"w": jax.ShapeDtypeStruct((2,), "float64")}
    with pytest.raises(MismatchError, match="jax_enable_x64"):
        restore_tree(tree, wide)
    with jax.enable_x64():
        assert_same(np.asarray(restore_tree(tree, wide)[0]["w"]), wide["w"])


def test_leaves_from_one_stored_variable_can_each_be_donated():
    stored, zeros = counting(256, 256), jnp.zeros((256, 256))
    tree = {"a": zeros, "b": zeros, "c": np.zeros_like(stored), "d": np.zeros_like(stored)}
    new, _ = restore_tree(tree, {"w": stored}, lambda name: "w")
    new["c"] += 1
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(new["a"])
    for value in (doubled / 2, new["b"], new["d"]):
        assert_same(np.asarray(value), stored)


def test_a_flat_mapping_is_saved_in_its_order_and_with_its_lists():
    saved = weightsvc.save({"z": jnp.ones(2, "bfloat16"), "list": [1, 2], "a.b": 3}, "net")
    assert [(v.name, v.dtype.name, v.shape) for v in saved.values()] == [
        ("z", "bfloat16", (2,)),
        ("list", "int64", (2,)),
        ("a.b", "int64", ()),
    ]


def test_what_cannot_be_done_is_said():
    source, abstract = {"w": counting(2)}, jax.ShapeDtypeStruct((2,), "float32")
    for tree in ({"w": jnp.zeros(2)}, {"w": np.zeros(2)}, Net(0)):
        with pytest.raises(FormatError, match="restore_tree"):
            weightsvc.restore(tree, source)
    with pytest.raises(MismatchError, match="Cannot save 'w': it is a ShapeDtypeStruct"):
        weightsvc.save({"w": abstract}, "net")
    (deleted := jnp.ones(2)).delete()
    with pytest.raises(MismatchError, match="Cannot save 'w': its buffer was deleted"):
        weightsvc.save({"w": deleted}, "net")
    with pytest.warns(UserWarning, match="'v' are not restored"):
        restore_tree({"w": abstract, "v": abstract}, source, strict=False)
    with pytest.raises(FormatError, match=r"outside jax\.jit"):
        jax.jit(lambda tree: restore_tree(tree, source))({"w": jnp.zeros(2)})
    with pytest.raises(FormatError, match=r"'v' .* is a set"):
        restore_tree({"w": abstract, "v": set()}, source)
    clashing = {"a/b": jnp.ones(1), "a": {"b": jnp.ones(1)}}
    with pytest.raises(MismatchError, match="several leaves are called 'a/b'"):
        restore_tree(clashing, source)
    with pytest.raises(FormatError, match="'a/b': two paths of keys"):
        weightsvc.save(clashing, "net")


def test_a_tree_has_the_same_names_on_the_host_and_is_restored_from_either():
    def tree_from(start):
        layers = [jnp.asarray(counting(2, 3, start=start + 10 * number)) for number in range(2)]
        return {"layers": layers, "betas": (0.5 + start, 0.25), "norms": [jnp.float32(start)], "mask": None}

    tree = tree_from(1)
    for form in (tree, jax.device_get(tree)):
        saved = weightsvc.save(form, "net")
        assert sorted(saved) == ["betas", "layers/0", "layers/1", "norms/0"]
        restored, report = restore_tree(tree_from(50), saved)
        assert_equal(restored, tree)
        assert (restored["betas"], report.unused) == ((1.5, 0.25), [])


def test_empty_containers_are_not_left_over():
    tree = {"state": {"w": jnp.ones(2), "list": [], "tuple": ()}}
    restored, _ = restore_tree(tree, weightsvc.save(tree, "net"))
    assert jax.tree.structure(restored) == jax.tree.structure(tree)


def test_a_list_of_numbers_is_restored_from_either_form_but_from_no_other_length():
    like = {"w": jnp.zeros(2), "sizes": [[0, 0], [0, 0]]}
    by_leaf = {f"sizes/{row}/{column}": 2 * row + column for row in range(2) for column in range(2)}
    for sizes in ({"sizes": [[0, 1], [2, 3]]}, {"sizes/0": [0, 1], "sizes/1": [2, 3]}, by_leaf):
        assert restore_tree(like, {"w": counting(2), **sizes})[0]["sizes"] == [[0, 1], [2, 3]]
    with pytest.raises(MismatchError, match=r"missing +sizes/0/0"):
        restore_tree(like, {"w": counting(2), "sizes": [[0, 1, 2], [3, 4, 5]]})


@pytest.mark.parametrize("numbers", [[3, 0.25], (True, 3), [2**60 + 1, 0.5], [[1, 2], [3, 4.5]]])
def test_a_list_of_mixed_numbers_comes_back_exactly(numbers):
    tree = {"w": jnp.ones(2), "numbers": numbers}
    like = {"w": jnp.zeros(2), "numbers": jax.tree.map(lambda number: type(number)(), numbers)}
    on_device, on_host = (weightsvc.save(form, "net") for form in (tree, jax.device_get(tree)))
    assert list(on_device) == sorted(on_host, key=list(on_device).index)
    for saved in (on_device, on_host):
        assert repr(restore_tree(like, saved)[0]["numbers"]) == repr(numbers)


def test_one_number_of_a_list_can_be_skipped():
    restored, _ = restore_tree({"betas": (0.0, 0.0)}, {"betas": [0.5, 0.25]}, {"": "", "betas/1": None})
    assert restored == {"betas": (0.5, 0.0)}


def test_a_value_beside_a_query_is_no_wrapper():
    w = jnp.ones(2)
    attention = {"attn/value": w, "attn/query": w}
    with pytest.raises(MismatchError, match=r"left over .* 'attn/value'"):
        restore_tree({"attn": {"query": w}}, attention)
    with pytest.raises(MismatchError, match=r"missing +attn"):
        restore_tree({"attn": w}, attention)
    _, report = restore_tree({"block": {"scale": w}}, {"block": {"scale": w, **attention}})
    assert report.unused == ["block/attn/value", "block/attn/query"]
