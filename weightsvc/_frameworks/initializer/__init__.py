"""`restore_initializer`, for TensorFlow, Sonnet, Keras 3 and tf-keras.

A framework calls an initializer once for each variable, or for each shard of one, and tells it little more
than a shape and a dtype. Start with initializer.py, which answers each such call in four steps:

1. call_stack.py works out which variable is being made, and for which model.
2. opened_sources.py opens the source, once for all the variables of that model.
3. finding.py picks the stored variable, and checks that it fits.
4. reading.py returns its value: a tensor when eager, and otherwise an op that reads when the graph runs.
"""

from weightsvc._base.environment import require_tensorflow

require_tensorflow()
