"""Foresees how a model will run, from a few synthetic blocks of its shape."""
