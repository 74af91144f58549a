"""From a source to GGUF files."""
