"""Compiled programs as PjRt has them: loaded on devices, run on buffers and serialized."""
