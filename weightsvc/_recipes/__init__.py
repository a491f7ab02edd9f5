"""Recipes, which turn one Checkpoint into another with other names and layouts.

A recipe is a list of rules in JSON, and each rule says how one or more variables are made of the source's.
Applying a recipe compiles its rules to expressions (see `_checkpoint/expressions.py`), one for each variable
of the result. That checks all shapes and reads nothing.

    recipe.py      Recipe, the public class. Start here.
    rules.py       from rules to expressions
    writing.py     from expressions to rules
    reversing.py   from expressions to those that undo them
    search/        `find_recipe`, which finds the expressions by running a Keras and a PyTorch model
"""
