"""Python's dicts, lists, dataclasses, closures and `**` in compiled code.

This emulation is frozen: mend its faults, but add no more of Python to it. It stands on numba's
private IR, so all of it must be ported to each release of numba.
"""
