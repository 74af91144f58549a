"""Loaded cases take turns, a slice of work at a time, so that the machine's drift hits all alike."""
