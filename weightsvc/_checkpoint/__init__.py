"""Checkpoint, the one type through which all weights pass.

A Checkpoint is a read-only mapping of names to Variables, whose values are read only when they are indexed.
Every file format, registry, framework and recipe produces one, and restoring, pushing, exporting and serving
each consume one. So no producer knows of any consumer.

This is what happens in `checkpoint["table"][10:20, [7, 3]]`:

1. The Checkpoint asks its Reader for the Entry called "table", and wraps that in a Variable. An Entry holds
   what is known without a read: the dtype, the shape, and the parts in which the variable was saved.
2. The Variable turns the index into a Selection, which has rising positions on each axis: here rows 10 to 19,
   and columns 3 and 7. So no Reader needs to know NumPy's rules of indexing.
3. The Reader fetches what the Selection needs from each part, and joins that into one array.
4. NumPy does what is left of the index: here it puts column 7 before column 3.

Start with checkpoint.py to use a Checkpoint, and with reader.py to produce one.

    boxes.py, selection.py, dtypes.py   shapes, positions and element types, in which all else is written
    attachments.py                      the rules for a version's files and metadata
    quantised.py                        which variables mean nothing without their scales
    memory.py                           a Checkpoint of arrays that are already in memory
    expressions.py, derived.py          a Checkpoint whose variables are computed from another's
    inherited.py                        the scales, attributes and the like that such a Checkpoint keeps
    nests.py, flattened.py              the containers and plain values around the variables
    partial.py, vocabularies.py         leaving out what a push or an export cannot carry
    streaming.py                        reading any amount of data in bounded memory
    diff.py, renames.py, ranking.py     comparing two Checkpoints
    statistics.py                       summarising one Variable
"""
