"""What runs a case."""
