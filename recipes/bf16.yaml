description: Weights in bfloat16.
quantize:
  scheme: bf16
