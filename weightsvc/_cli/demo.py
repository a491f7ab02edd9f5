import tempfile

from weightsvc._cli.options import RegistryOption
from weightsvc._cli.output import say
from weightsvc._cli.tensorflow import import_tensorflow_quietly


def demo(registry: RegistryOption = None) -> None:
    """Train a small GravNet, save it, serve it and restore it.

    It uses a temporary registry, unless --registry names one.
    """
    say("Loading TensorFlow...")
    import_tensorflow_quietly()
    from weightsvc._cli.demo_tour import run_tour

    with tempfile.TemporaryDirectory(prefix="weightsvc-demo-") as scratch:
        run_tour(registry or scratch, say)
