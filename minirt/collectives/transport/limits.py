"""The sizes at which collectives change their algorithm. Predictions follow them too."""

EAGER_LIMIT = 16 * 1024
"""A message up to this size is eager: it is copied, so its sender need not wait for its readers.
A larger one is zero-copy: peers read the sender's own array."""
GATHER_LIMIT = 2**20
"""The most that a small reduction between processes gathers from all members together."""
STRETCH_BYTES, LEAST_PART_BYTES = 4 * 2**20, 64 * 1024
"""What a large `all_reduce` between processes takes at a time, and each process of that."""
LEAST_CHUNK_BYTES, LONGEST_CHUNK_BYTES = 64 * 1024, 4 * 2**20
"""What a large `exclusive_scan` passes along its chain at a time."""
