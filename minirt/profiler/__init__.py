"""The profiler: it records what devices do, writes a Chrome trace, and replays it on a network."""
