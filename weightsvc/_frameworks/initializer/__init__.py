"""`restore_initializer`, for TensorFlow, Sonnet, Keras 3 and tf-keras.

A framework calls an initializer once for each variable, or for each shard of one, and tells it little more
than a shape and a dtype. Start with initializer.py, which answers each such call in five steps:

1. call_stack.py works out which variable is being made, and layers_around.py which Keras layers are near it.
2. series.py decides which model it belongs to, so that the source is opened once for all of that model.
3. finding.py picks the stored variable.
4. checks.py refuses it if it does not fit or may be another layer's. vocabularies.py compares its tokens.
5. reading.py returns its value: a tensor when eager, and otherwise an op that reads when the graph runs.

unread.py stands in for a value while a saved model is loaded without the source.
"""

from weightsvc._base.environment import require_tensorflow

require_tensorflow()
