"""Pairs of a PyTorch model and its copy in Keras. Each function returns both, and a batch's shape."""

import keras
import numpy as np
import torch
from keras import layers, ops
from torch import nn


class Network(nn.Module):
    """A module whose `forward` is `function(self, x)`. A member that is a shape becomes a parameter."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(torch.empty(member)) if isinstance(member, tuple) else member)

    def forward(self, x):
        return self.function(self, x)


def scrambled(module):
    """Give the module random weights, so that no two of its tensors are equal, and return it."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                values = torch.randn(tensor.shape, generator=generator) * max(tensor[0].numel(), 4) ** -0.5
                tensor.copy_(values.abs() + 0.5 if name.endswith("running_var") else values)
    return module


def functional(shape, function):
    x = keras.Input(shape)
    return keras.Model(x, function(x))


def channels_first(module):
    """Return the module wrapped so that it takes images with their channels last, as Keras does."""
    return Network(lambda m, x: m.net(x.movedim(-1, 1)), net=module)


def branches(epsilon=1e-5, library=keras):
    """Three equal convolutions, which only later layers tell apart, and a Dense on a flattened image."""

    def forward(m, x):
        x = torch.cat([m.norm(m.a(x)), m.b(x).relu(), m.c(x)], 1)
        return m.out(m.act(m.up(m.point(m.depth(x)))).flatten(1))

    module = Network(
        forward,
        **{name: nn.Conv2d(3, 3, 3, padding=1) for name in "cab"},
        norm=nn.BatchNorm2d(3),
        depth=nn.Conv2d(9, 18, 3, groups=9, bias=False),
        point=nn.Conv2d(18, 4, 1),
        up=nn.ConvTranspose2d(4, 4, 2, 2),
        act=nn.PReLU(4),
        out=nn.Linear(4 * 4 * 4, 5),
    )
    kinds, x = library.layers, library.Input((4, 4, 3))
    c, b, a = (kinds.Conv2D(3, 3, padding="same", activation=each)(x) for each in (None, "relu", None))
    y = kinds.Concatenate()([kinds.BatchNormalization(epsilon=epsilon, name="norm")(a), b, c])
    y = kinds.Conv2DTranspose(4, 2, 2)(kinds.SeparableConv2D(4, 3, depth_multiplier=2)(y))
    y = kinds.Dense(5)(kinds.Flatten()(kinds.PReLU(shared_axes=[1, 2])(y)))
    return channels_first(module), library.Model(x, y), (2, 4, 4, 3)


def encoder(tokens=5):
    """PyTorch's own encoder. The Keras layers are numbered, so that the rules of its blocks can merge."""
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3)

    def blocks(x):
        for i in range(3):
            x = x + layers.MultiHeadAttention(2, 4, name=f"attention_{i}")(x, x)
            x = layers.LayerNormalization(epsilon=1e-5, name=f"norm_{i}_a")(x)
            x = x + layers.Dense(8, name=f"down_{i}")(layers.Dense(8, "relu", name=f"up_{i}")(x))
            x = layers.LayerNormalization(epsilon=1e-5, name=f"norm_{i}_b")(x)
        return x

    return module, functional((None, 8), blocks), (2, tokens, 8)


def decoder(unmasked=None):
    """Cross-attention whose keys and values all have one input. Keras's block `unmasked` lacks its mask."""

    def forward(m, x):
        for i in range(3):
            memory = m.memory.expand(len(x), 5, 8)
            x = x + m.blocks[i](x, memory, memory, attn_mask=later)[0]
        return x

    def blocks(x):
        memory = layers.Embedding(5, 8)(ops.cast(x[..., 0] * 0, "int32") + np.arange(5, dtype="int32"))
        for i in range(3):
            x = x + layers.MultiHeadAttention(2, 4, name=f"cross_{i}")(
                x, memory, use_causal_mask=i != unmasked
            )
        return x

    later = torch.ones(5, 5, dtype=bool).triu(1)
    attentions = nn.ModuleList(nn.MultiheadAttention(8, 2, batch_first=True) for _ in range(3))
    return Network(forward, blocks=attentions, memory=(5, 8)), functional((5, 8), blocks), (2, 5, 8)


def nearly_gelu():
    """Keras approximates a GELU so well that the error shows only in later layers."""
    stack = [nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 4)]

    def activation(x):
        return (ops.gelu(x, False) + ops.gelu(x, True)) / 2

    up = layers.Dense(64, activation, name="up")
    ours = [up, layers.Dense(8), layers.LayerNormalization(epsilon=1e-5), layers.Dense(4)]
    return nn.Sequential(*stack), keras.Sequential([keras.Input((4,)), *ours]), (8, 4)


def two_heads(theirs, ours):
    """Two equal heads. `theirs` makes PyTorch's result from their outputs, and `ours` makes Keras's."""
    module = Network(lambda m, x: theirs(m.a(x), m.b(x)), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    model = functional((4,), lambda x: ours(layers.Dense(3, name="a")(x), layers.Dense(3, name="b")(x)))
    return module, model, (2, 4)


def interleaved_heads():
    """PyTorch has one tensor with the query, key and value of the first head, then those of the second."""

    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (2, 3, 4)).permute(3, 0, 2, 1, 4)
        return m.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    module = Network(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8))
    return module, functional((5, 8), lambda x: layers.MultiHeadAttention(2, 4)(x, x)), (2, 5, 8)


def fused_in_keras():
    """Keras has one Dense for what are three modules in PyTorch."""

    def forward(m, x):
        return (m.q(x) @ m.k(x).mT).softmax(-1) @ m.v(x)

    def attend(x):
        q, k, v = ops.split(layers.Dense(12)(x), 3, -1)
        return ops.softmax(q @ ops.swapaxes(k, 1, 2)) @ v

    return (
        Network(forward, **{name: nn.Linear(4, 4) for name in "vqk"}),
        functional((5, 4), attend),
        (2, 5, 4),
    )


class Scale(keras.Layer):
    def build(self, shape):
        self.factor, self.shift = (self.add_weight(shape[-1:]) for _ in range(2))

    def call(self, x):
        return x * self.factor + self.shift


class Vision(keras.Model):
    def __init__(self):
        super().__init__()
        self.gains = [self.add_weight((4,)) for _ in range(2)]
        self.token, self.places = self.add_weight((1, 1, 4)), self.add_weight((5, 4))
        self.last, self.mix, self.scale, self.patch = (
            layers.Dense(4),
            layers.Dense(4),
            Scale(),
            layers.Conv2D(4, 2, 2),
        )

    def call(self, x):
        x = ops.reshape(self.patch(x), (-1, 4, 4))
        x = self.scale(ops.concatenate([ops.tile(self.token, (len(x), 1, 1)), x], 1) + self.places)
        x = x + self.gains[1] * self.mix(x)
        return ops.mean(self.last(x), 1) * self.gains[0]


def bare_parameters():
    """A subclassed model, not yet built. Its reference has a parameter that nothing uses."""

    def forward(m, x):
        x = m.patch(x).flatten(2).mT
        x = (torch.cat([m.token.expand(len(x), 1, 4), x], 1) + m.places) * m.a + m.b
        return m.last(x + m.first_gain * m.mix(x)).mean(1) * m.last_gain

    bare = {"token": (1, 1, 4), "mask": (1, 1, 4), "places": (1, 5, 4)}
    bare |= dict.fromkeys(("b", "last_gain", "a", "first_gain"), (4,))
    module = Network(forward, patch=nn.Conv2d(3, 4, 2, 2), mix=nn.Linear(4, 4), last=nn.Linear(4, 4), **bare)
    return channels_first(module), Vision(), (2, 4, 4, 3)


def recurrent():
    def forward(m, x):
        return m.out(m.plain(m.stack(m.gru(x)[0])[0])[0])

    options = {"batch_first": True}
    module = Network(
        forward,
        gru=nn.GRU(4, 2, 2, bidirectional=True, **options),
        stack=nn.LSTM(4, 4, 2, **options),
        plain=nn.RNN(4, 4, **options),
        out=nn.Linear(4, 4),
    )
    stack = [
        *(layers.Bidirectional(layers.GRU(2, return_sequences=True)) for _ in range(2)),
        layers.RNN([layers.LSTMCell(4), layers.LSTMCell(4)], return_sequences=True),
        layers.SimpleRNN(4, return_sequences=True),
        layers.TimeDistributed(layers.Dense(4)),
    ]
    return module, keras.Sequential([keras.Input((3, 4)), *stack]), (2, 3, 4)


def in_another_order():
    """Keras takes the last step first, so what its Dense gives is nowhere in PyTorch's run."""
    module = Network(lambda m, x: m.b(m.a(x).relu()[:, -1]), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    return (
        module,
        functional((3, 4), lambda x: layers.Dense(4)(ops.relu(layers.Dense(4)(x[:, -1])))),
        (2, 3, 4),
    )


def batch(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, "float32")
