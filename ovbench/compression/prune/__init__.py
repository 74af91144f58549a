"""Choosing the weights to remove."""
