"""What runs a model. `registry.py` lists the engines, and `base.py` says what one must do."""
