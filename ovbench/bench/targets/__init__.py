"""What the user named, to variants that match it."""
