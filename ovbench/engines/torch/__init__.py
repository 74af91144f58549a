"""The uncompressed model in PyTorch."""
