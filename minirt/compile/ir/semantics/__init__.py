"""What each operation means, in NumPy. The interpreter runs these rules."""
