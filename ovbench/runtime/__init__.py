"""Variants on disk, and the graphs that run them."""
