"""Validation of array arguments, and the tile sources that the chunk loop reads."""
