"""Readers for GPTQ, AWQ and compressed-tensors checkpoints."""
