"""From a scheduled program to loaded machine code: its steps, entry points and linking."""
