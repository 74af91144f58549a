description: The checkpoint's own integers, scales and types, without rounding again.
quantize:
  scheme: keep
