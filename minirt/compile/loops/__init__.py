"""Loop nests: the code of fused elementwise work, data movement and reductions."""
