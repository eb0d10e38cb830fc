"""From a user's Python function to a `Program`, through numba."""
