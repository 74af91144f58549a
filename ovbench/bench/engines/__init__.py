"""The modules that scripts of ovbench 0.1 run."""
