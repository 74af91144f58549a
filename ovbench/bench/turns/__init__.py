"""Loaded cases take turns, a pass at a time, so that the machine's drift hits all alike."""
