"""`Array`, and how its blocks are made, placed and moved."""
