"""Keras layers on the graph ops. Start reading at `gravnet`; `edge_conv` and `message_passing` are alike.

A layer's `call` finds the mask of its points (`masks`), turns its inputs into rows (`batches`), computes on
those, and turns the result back. While a model is being built, `compute_output_spec` runs in its place, and
refuses inputs whose mask Keras has dropped on the way (`lost_masks`).
"""
