"""Building LLVM IR: registers, arithmetic and the emitter that the loops and routines use."""
