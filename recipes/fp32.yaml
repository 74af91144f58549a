description: The uncompressed model in 32-bit floats.
