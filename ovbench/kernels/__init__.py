"""The sparse int8 kernel: its C++ source, its build, packing, and the graph rewrite."""
