"""The compiled kernels, as far as TensorFlow's ops and PyTorch's use them alike.

The build installs the compiled files in compiled/. `library` finds and loads one, and `self_test` tries the
CUDA kernels on a card before they are used. This package needs only the standard library, so that
`make gpu-check` runs on a machine with few packages.
"""
