description: 4-bit weights fitted to the float model, for ovbench's kernel, which rounds activations to 8 bits.
calibration:
  samples: 64
  length: 512
quantize:
  scheme: int4-fitted
  bits: 4.6
  head: true
runtime:
  kernel: packed
