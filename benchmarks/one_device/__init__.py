"""Programs and single operations that nobody has sharded, on all the cores."""
