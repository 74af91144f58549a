"""Checkpoints and cards, what a config implies, and the PyTorch model that is filled a block at a time."""
