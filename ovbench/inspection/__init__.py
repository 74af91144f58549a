"""What `inspect`, `profile`, `doctor` and `list` find."""
