description: Weights in 16-bit floats.
quantize:
  scheme: fp16
