"""Keras 3, on any of its back ends, and tf-keras. Start with framework.py.

- Describing a model: layers.py and variables.py, with kinds.py to tell objects apart.
- Restoring: conventions.py lists the matchers, which lie in matchers/ and from_torch.py. old_layouts.py sees
  to older files. optimizer.py restores the state that saved_optimizer.py reads. lookups.py compares
  vocabularies, which stored_lookups.py reads, and wiring.py tells which variables they bear on.
  flattening.py finds where PyTorch's order of features differs.
- Layers without names: numbering.py pairs them, and ambiguity.py, with stored_order.py, finds those that may
  have been taken for each other. in_modules.py does so for the models that a tf.Module holds.
- Saving and loading: state.py, save_version.py, load_model.py, resuming.py, configs.py and keras2_config.py.
- Running: predict.py and event_batches.py for `weightsvc run`, and probe.py for `verify`.

backends/ has what differs between the back ends, and private.py every private name of Keras that we use.
"""

from weightsvc._base.environment import require_keras

require_keras()
