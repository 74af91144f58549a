"""Rounds a block to 4 bits so that its outputs stay those of the float model."""
