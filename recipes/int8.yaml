description: 8-bit weights with a scale for each row, and float activations.
quantize:
  scheme: int8
