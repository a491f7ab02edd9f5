"""The registry as a storage of torch.distributed.checkpoint: start at `writer` and `reader`.

PyTorch's planners flatten a nest into dotted keys, and decide which rank saves or loads which box. A key
stands for a tensor, or for any other value, which is passed as the bytes of `torch.save`. `keys` translates
between those keys and a version's names and nest.
"""
