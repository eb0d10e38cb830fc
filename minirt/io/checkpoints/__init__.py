"""A nested state as a folder of plain `.npy` files and one JSON manifest."""
