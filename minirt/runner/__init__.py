"""`python -m minirt`: run a NumPy script on minirt, or check the installation."""
