"""Graph networks for Keras and TensorFlow, built on `weightsvc.ops`. Start with `layers`.

- `layers` has GravNet, EdgeConv and DistanceWeightedMessagePassing, which `weightsvc.layers` exports.
- `hgcalml` runs what the library HGCalML has trained, behind `weightsvc.hgcalml` and `load_model`.
- `check_op` tests a TensorFlow op, for `weightsvc.testing`, and `doctor` runs it for `weightsvc doctor`.

Saved Keras files hold the name and the module of each registered class, the keys of its config, and the
names of the attributes that hold its sublayers. So none of these may change.
"""

from weightsvc._base.environment import require_tensorflow

require_tensorflow()
