"""GGUF files, and llama.cpp as a library."""
