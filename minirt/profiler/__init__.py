"""The profiler: `recording` gathers what happened, and `chrome_trace` writes it."""
