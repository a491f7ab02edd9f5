"""Bring timm's ResNet-18 into Keras, with no mapping written by hand.

It needs `pip install torch huggingface_hub`, and downloads 47 MB.
"""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn

import weightsvc

PUBLISHED = "hf://timm/resnet18.a1_in1k/model.safetensors"
# Each stage's width and stride. A stage has two blocks.
STAGES = [(64, 1), (128, 2), (256, 2), (512, 2)]


class Block(nn.Module):
    def __init__(self, width, stride):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(width // stride, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Identity()
        if stride > 1:
            shrink = nn.Conv2d(width // stride, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(shrink, nn.BatchNorm2d(width))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def torch_resnet():
    """Build ResNet-18 in PyTorch, with timm's names."""
    net = nn.Sequential()
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.relu, net.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, (width, stride) in enumerate(STAGES, 1):
        net.add_module(f"layer{number}", nn.Sequential(Block(width, stride), Block(width, 1)))
    net.mean, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return net.eval()


def keras_resnet():
    """Build ResNet-18 in Keras, with no nesting and with whatever names Keras gives."""

    def convolve(x, width, size, stride):
        # "same" would pad unevenly at stride 2.
        x = layers.Conv2D(width, size, stride, use_bias=False)(layers.ZeroPadding2D(size // 2)(x))
        return layers.BatchNormalization(epsilon=1e-5)(x)

    def block(x, width, stride):
        y = convolve(layers.ReLU()(convolve(x, width, 3, stride)), width, 3, 1)
        return layers.ReLU()(y + (x if stride == 1 else convolve(x, width, 1, stride)))

    images = keras.Input((None, None, 3))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(convolve(images, 64, 7, 2))))
    for width, stride in STAGES:
        x = block(block(x, width, stride), width, 1)
    return keras.Model(images, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))


def batch(seed, size):
    """Return the same images twice: with their channels last for Keras, and first for PyTorch."""
    images = np.random.default_rng(seed).normal(size=(2, size, size, 3)).astype("float32")
    return images, torch.tensor(images).movedim(-1, 1)


reference, model = torch_resnet(), keras_resnet()
weightsvc.restore(reference, PUBLISHED)
images, torch_images = batch(0, 64)
recipe = weightsvc.find_recipe(model, reference, images, (torch_images,))
print(recipe)

# From here on PyTorch only checks the result. The recipe takes the published file.
model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
print(weightsvc.restore(model, recipe.apply(PUBLISHED)))
images, torch_images = batch(1, 224)
expected = reference(torch_images).detach().numpy()
error = np.abs(keras.ops.convert_to_numpy(model(images)) - expected).max() / np.abs(expected).max()
print(f"On other images, the logits differ by {error:.1e}.")
assert error < 2e-5
