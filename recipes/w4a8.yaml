description: 4-bit weights fitted to the float model, for ovbench's kernel, which rounds activations to 8 bits.
calibration:
  samples: 32
  length: 128
quantize:
  scheme: int4-fitted
  bits: 4.64
  damping: 0.7
  tuning_epochs: 0
  head: true
runtime:
  kernel: packed
