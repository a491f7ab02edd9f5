"""The four ways to put layers in a row, in Keras 3 or in tf-keras. Each model takes three features."""


def functional(library, *layers, name="net"):
    x = inputs = library.Input((3,))
    for layer in layers:
        x = layer(x)
    return library.Model(inputs, x, name=name)


def subclassed(library, *layers, name="net"):
    class Net(library.Model):
        def call(self, x):
            for layer in self.steps:
                x = layer(x)
            return x

    model = Net(name=name)
    model.steps = list(layers)
    return model


def lazy(library, *layers, name="net"):
    """Return a Sequential that has no input, and so is built by its first call."""
    return library.Sequential(list(layers), name=name)


def sequential(library, *layers, name="net"):
    return library.Sequential([library.Input((3,)), *layers], name=name)


STYLES = [functional, subclassed, lazy, sequential]
