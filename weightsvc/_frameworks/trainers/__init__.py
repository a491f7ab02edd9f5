"""`SaveVersion` for the Trainer of transformers and for Lightning.

of_transformers.py and of_lightning.py are the callbacks. They decide when a version is due, what it holds,
and how a run resumes from it. Both build on callback.py, which has their options, and on run.py, which keeps
the ranks in step and lays out a version. generators.py saves and sets the sources of randomness.

Neither framework lets a callback resume a run, so each callback wraps a few methods of its own trainer while
that trains. lightning_loops.py has all that is private in Lightning.
"""
