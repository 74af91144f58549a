"""Variants, GGUF files and exports on disk, the graphs that run them, and the kernel."""
