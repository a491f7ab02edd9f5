"""Runs what was written or trained with HGCalML, a library of graph networks for calorimeters.

Comments here call HGCalML "the original", and a point a "hit". There are four ways in:

- `load_model` rebuilds a whole network from its Keras 2 file, and is the place to start reading. `catalog`
  makes each layer, `weights` fills them, `wiring` says which is called on what, and `model` wraps the result.
- `load_layer` makes one GravNet or message-passing layer from its weights, also where there is no config.
- `functions` has the original's Python functions.
- `original_ops` registers the original's op names, so that its SavedModels load.
"""
