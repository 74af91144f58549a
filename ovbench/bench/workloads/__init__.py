"""What is timed. `registry.py` lists the workloads, and `base.py` says what one must do."""
