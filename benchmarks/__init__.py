"""minirt beside its peers. Run `python -m benchmarks --help`, or see docs/guide/performance.md."""
