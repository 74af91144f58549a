"""ovbench's kernel for 4- and 8-bit weights: its C++ source, its build, packing, and the graph rewrite."""
