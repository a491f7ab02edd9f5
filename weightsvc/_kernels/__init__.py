"""What the bindings of both frameworks need from the compiled files, which are installed in compiled/.

It imports only the standard library, so that `make gpu-check` runs on a machine with few packages.
"""
