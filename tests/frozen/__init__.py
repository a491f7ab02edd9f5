"""Stores and models that earlier releases wrote, and the tests that they still open.

Each archive lies beside a module of the same name, which says what it holds. No archive may ever change.
"""
