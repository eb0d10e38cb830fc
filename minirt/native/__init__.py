"""Atomics, waiting, records in raw memory and machine code. The only room that touches LLVM."""
