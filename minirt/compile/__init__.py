"""From a Python function to an `Executable`."""
