"""From a scheduled program to loaded machine code: its stages, entry points and linking."""
