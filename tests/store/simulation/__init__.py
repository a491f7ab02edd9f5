"""A seeded, model-based test of the store, through the public API and the command line alone.

    __main__.py     the story that a seed stands for; start reading here
    operations.py   what users do, and how the next operation is drawn
    workers.py      the processes, which take turns and are killed at seeded steps
    faults.py       flipped bits, lost catalogs and a clock that jumps
    model.py        what each operation means, on plain dicts
    oracle.py       what a registry and its backup must show

The seed also decides the order in which the processes take their steps, so a failure can be repeated.
"""
