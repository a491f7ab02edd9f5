"""DictModel, the Keras model that `load_model` returns for one of HGCalML's networks.

To Keras it is a Functional model, so it can be saved, summarised and built upon. But its `call` runs the
`Wiring`, which needs only some of the inputs, and its `predict` keeps events whole.
"""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import abridge
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.event_batches import JoinedRun, row_splits_among
from weightsvc._gnn.hgcalml.wiring import Wiring
from weightsvc._gnn.layers.common import on_tensorflow, require_tensorflow_backend


@keras.saving.register_keras_serializable(package="weightsvc")
class DictModel(keras.Model):  # type: ignore[misc]
    """One of HGCalML's networks, for inference. Call it on a mapping from the names of inputs to arrays.

    Inputs that feed only losses may be left out. Outputs that need a missing input are left out too.
    """

    def __init__(self, wiring: Wiring, **keywords: Any) -> None:
        require_tensorflow_backend("An HGCalML model")
        inputs, outputs = wiring.connect()
        super().__init__(inputs=inputs, outputs=outputs, **keywords)
        self._wiring = wiring
        self.supports_jit = False
        # Keras's own check would insist on every input.
        self.input_spec = None

    @property
    def _accepted_inputs(self) -> list[str]:
        """The names of all inputs. `weightsvc run` leaves the matching of names to a model that has this."""
        return list(self._wiring.inputs)

    @on_tensorflow
    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if training and self.trainable:
            raise FormatError(
                f"{self.name!r} cannot train as in HGCalML: its losses, and the updates of GooeyBatchNorm "
                "and of the thresholds, are not implemented. To fine-tune it with a loss of your own, call "
                "it with training=False. To train only what you build on it, set its `trainable` to False."
            )
        given = self._by_name(inputs)
        missing_by_output = self._wiring.missing_inputs(given)
        if missing_by_output:
            self._report_missing(missing_by_output, given)
        return self._wiring.run(self._tensors_of(given), without=missing_by_output)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Return the outputs for arrays, or for a dataset or generator whose batches hold whole events.

        Arrays go in as one batch, because Keras would cut hits and row splits alike. The outputs of several
        batches are joined as if they had been one: row splits and indices count through all events.
        """
        if isinstance(x, Mapping | list | tuple):
            return self.predict_on_batch(x)
        if hasattr(x, "shape"):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        if steps == -1:
            # In Keras, both -1 and None mean all batches.
            steps = None
        batches, count = keras_private.batches_in(x)
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = keras.callbacks.CallbackList(
                callbacks,
                add_progbar=verbose != 0,
                verbose=verbose,
                epochs=1,
                steps=steps or count,
                model=self,
            )
        run = JoinedRun(self, self.predict_on_batch)
        self.stop_predicting = False
        callbacks.on_predict_begin()
        for step, batch in enumerate(itertools.islice(batches, steps)):
            callbacks.on_predict_batch_begin(step)
            inputs, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
            given = self._by_name(inputs)
            arrays = {name: np.asarray(given[name]) for name in self._wiring.inputs if name in given}
            outputs = run.add(inputs, row_splits_among(arrays))
            callbacks.on_predict_batch_end(step, {"outputs": outputs})
            if self.stop_predicting:
                break
        callbacks.on_predict_end()
        return run.joined()

    def save(self, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
        if str(filepath).endswith((".h5", ".hdf5")):
            raise FormatError(f"Nothing could load {self.name!r} from an .h5 file again. Save it as .keras.")
        return super().save(filepath, *arguments, **keywords)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "trainable": self.trainable, **self._wiring.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "DictModel":
        model = cls(Wiring.from_config(config, custom_objects), name=config["name"])
        # Setting `trainable` to True would make the frozen layers trainable too.
        if not config["trainable"]:
            model.trainable = False
        return model

    # `weightsvc run` looks for this method and for `_accepted_inputs` by their names, in _frameworks/keras.
    def _values_inside(self, tensors: list[Any], inputs: Any) -> Any:
        """Compute symbolic tensors of this model that it does not return. `JoinedRun` asks for them."""
        names = [self._wiring.name_of(tensor) for tensor in tensors]
        return self._wiring.compute(names, self._tensors_of(self._by_name(inputs)))

    def _tensors_of(self, given: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        return {name: self._converted(name, given[name]) for name in self._wiring.inputs if name in given}

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        """Return the inputs that were given, by name. Inputs without names must be complete, and in order."""
        if not isinstance(inputs, Mapping):
            names = list(self._wiring.inputs)
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise MismatchError(
                    f"{self.name!r} got {len(values)} inputs without names, but has {len(names)}: "
                    f"{abridge(names, 20)}. To leave some out, pass a mapping."
                )
            inputs = dict(zip(names, values, strict=True))
        return {name: value for name, value in inputs.items() if value is not None}

    def _report_missing(self, missing_by_output: Mapping[str, list[str]], given: Mapping[str, Any]) -> None:
        """Warn of the outputs that are left out, or raise if the model cannot return the others alone."""
        names = dict.fromkeys(itertools.chain.from_iterable(missing_by_output.values()))
        missing = abridge(list(names), 20)
        has_named_outputs = isinstance(self._wiring.outputs, Mapping)
        computable = self._wiring.computed_outputs().difference(missing_by_output)
        if not has_named_outputs or not computable:
            raise MismatchError(
                f"{self.name!r} needs {missing}, but got {abridge(list(given), 20) or 'nothing'}."
            )
        left_out = abridge(list(missing_by_output), 20)
        warnings.warn(
            f"{self.name!r} leaves out the outputs {left_out}, which need {missing}.",
            stacklevel=3,
        )

    def _converted(self, name: str, value: Any) -> tf.Tensor:
        """Return an input in its stored dtype and shape. [V] is taken for [V, 1]. No integer may change."""
        spec = self._wiring.inputs[name]
        shape = [None, *spec["shape"][1:]]
        given = tf.convert_to_tensor(value)
        tensor = tf.cast(given, spec["dtype"])
        if tensor.dtype.is_integer and given.dtype != tensor.dtype:
            is_kept = tf.reduce_all(tf.cast(tensor, given.dtype) == given)
            if given.dtype.is_unsigned:
                # A value that has wrapped around to a negative one would wrap back, too.
                is_kept &= tf.reduce_all(tf.cast(tensor, tf.int64) >= 0)
            tf.debugging.Assert(is_kept, [f"{name!r} has values that {spec['dtype']} cannot hold."])
        if tensor.shape.rank == len(shape) - 1 and shape[-1] == 1:
            tensor = tensor[..., None]
        if not tensor.shape.is_compatible_with(shape):
            raise MismatchError(f"{name!r} must have the shape {tuple(shape)}, but has {tensor.shape}.")
        return tf.ensure_shape(tensor, shape)
