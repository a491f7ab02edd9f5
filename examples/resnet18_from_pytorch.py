"""Restore timm's ResNet-18 into Keras, and compare each layer with PyTorch's.

It needs `pip install torch huggingface_hub`, and downloads 47 MB. PyTorch only supplies the reference.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from huggingface_hub import hf_hub_download

import weightsvc

# Each stage's name, width and stride. It has two blocks.
STAGES = [("layer1", 64, 1), ("layer2", 128, 2), ("layer3", 256, 2), ("layer4", 512, 2)]


def keras_resnet():
    """Layers are named and nested as in the file, so that no scopes need mapping."""
    import keras
    from keras import layers

    def convolve(x, width, size, stride, names):
        # "same" would pad unevenly at stride 2.
        x = layers.ZeroPadding2D(size // 2)(x)
        x = layers.Conv2D(width, size, stride, use_bias=False, name=names[0])(x)
        return layers.BatchNormalization(epsilon=1e-5, name=names[1])(x)

    def nested(name, x, function, *arguments):
        inner = keras.Input(x.shape[1:])
        return keras.Model(inner, function(inner, *arguments), name=name)(x)

    def block(x, width, stride):
        y = layers.ReLU()(convolve(x, width, 3, stride, ("conv1", "bn1")))
        y = convolve(y, width, 3, 1, ("conv2", "bn2"))
        shortcut = x if stride == 1 else nested("downsample", x, convolve, width, 1, stride, ("0", "1"))
        return layers.ReLU()(y + shortcut)

    def stage(x, width, stride):
        return nested("1", nested("0", x, block, width, stride), block, width, 1)

    images = keras.Input((224, 224, 3))
    x = layers.ReLU()(convolve(images, 64, 7, 2, ("conv1", "bn1")))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for name, width, stride in STAGES:
        x = nested(name, x, stage, width, stride)
    return keras.Model(images, layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x)))


def pytorch_activations(path, images):
    """Return each layer's (input, output), channels last. The key "" is the whole model."""
    import torch
    from torch.nn import functional

    with weightsvc.open(path) as checkpoint:
        weights = {name: torch.tensor(array) for name, array in checkpoint.read().items()}
    recorded = {}

    def record(name, x, y):
        recorded[name] = tuple(tensor.movedim(1, -1).numpy() for tensor in (x, y))
        return y

    def convolve(x, stride, conv, norm):
        kernel = weights[f"{conv}/weight"]
        padding = kernel.shape[-1] // 2
        # Keras pads in a layer of its own, so its convolution gets the padded input.
        y = record(
            conv, functional.pad(x, [padding] * 4), functional.conv2d(x, kernel, None, stride, padding)
        )
        leaves = [weights[f"{norm}/{leaf}"] for leaf in ("running_mean", "running_var", "weight", "bias")]
        return record(norm, y, functional.batch_norm(y, *leaves))

    def block(x, stride, at):
        y = convolve(x, stride, f"{at}/conv1", f"{at}/bn1").relu()
        y = convolve(y, 1, f"{at}/conv2", f"{at}/bn2")
        shortcut = x if stride == 1 else convolve(x, stride, f"{at}/downsample/0", f"{at}/downsample/1")
        return record(at, x, (y + shortcut).relu())

    inputs = torch.tensor(images).movedim(-1, 1)
    x = functional.max_pool2d(convolve(inputs, 2, "conv1", "bn1").relu(), 3, 2, 1)
    for name, _, stride in STAGES:
        x = block(block(x, stride, f"{name}/0"), 1, f"{name}/1")
    x = x.mean((2, 3))
    record("", inputs, record("fc", x, functional.linear(x, weights["fc/weight"], weights["fc/bias"])))
    return recorded


if __name__ == "__main__":
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    images = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype("float32")
    # In a process of its own, as it would be on the machine where the model was trained.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        probe = pool.submit(pytorch_activations, path, images).result()

    model = keras_resnet()
    with (
        tempfile.TemporaryDirectory() as location,
        weightsvc.open(path) as file,
        weightsvc.connect(location).save(file, "resnet18", probe=probe) as version,
    ):
        print(weightsvc.restore(model, version, layouts="torch"))
        verification = weightsvc.verify(model, version, tolerance=1e-4)
    print(verification)
    assert verification.ok
    print(
        f"Largest relative error: {max(check.relative_error for check in verification.layers.values()):.1e}"
    )
