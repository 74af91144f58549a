description: Another name for int8.
quantize:
  scheme: int8
