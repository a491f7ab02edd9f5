"""Restoring a source into a live model, whichever framework built it.

A restore is a plan and then its execution. restore.py joins the steps, and is the place to start reading.

1. The framework describes the model as named variables (model.py, framework.py).
2. The `scope` argument says where in the source each name lies (scopes.py).
3. An ordered list of matchers finds the stored variable for each name (matching.py).
4. The planner compares shapes and dtypes, and lists what is missing or left over (plan.py). `layouts`
   and `cast` become expressions, as in a recipe (layouts.py), and `resize` says which elements go where
   (resize.py, tokens.py). Planning changes nothing, and nothing changes a plan.
5. A plan that does not fit is refused. Otherwise all values are read, and only then assigned. Either
   way, report.py puts the plan into words.

options.py has the record of the keyword arguments. since.py saves reading what the model holds already, and
verify.py has the result of `verify`.

This package imports no framework, and names one only in errors and for `layouts="torch"`. What is particular
to a framework lies in weightsvc._frameworks.
"""
