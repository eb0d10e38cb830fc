"""Descriptions of where an array lies: meshes, specs, shardings and block geometry."""
