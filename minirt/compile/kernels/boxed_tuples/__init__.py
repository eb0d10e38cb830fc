"""Wide tuples, dicts and lists, which compiled code keeps in a block of memory.

numba holds a tuple in registers, and copies or counts references to all its items at each step.
LLVM's time then grows with the square of the width. A boxed tuple is one pointer.
"""
