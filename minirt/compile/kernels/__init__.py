"""From a user's Python function to a `Program`, through numba.

Importing numba would be a third of an array program's start. So the layers above import only
modules that do not need it, and those load the rest, `api.py` first, when they are used.
"""
