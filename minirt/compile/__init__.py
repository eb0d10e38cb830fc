"""From a function to a `Program`: the kernel compiler, and the array compiler."""
