"""How a kernel's calls into the runtime are typed and emitted."""
