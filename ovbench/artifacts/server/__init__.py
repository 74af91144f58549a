"""The server of an export. Each export has a copy, so it imports nothing else of ovbench."""
