"""Cards, checkpoints and text."""
