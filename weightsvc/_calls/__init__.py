"""The public functions, such as `save` and `restore`, which join the packages below.

Start with restoring.py for `restore` and `verify`, or with registries.py for `save` and `connect`.
"""
