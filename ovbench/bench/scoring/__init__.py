"""What a variant costs in quality."""
