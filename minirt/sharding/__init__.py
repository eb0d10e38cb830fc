"""The global view: meshes, specs, `Array` and `shard_map`."""
