description: Weights fitted to 4 bits, or to 5 where that gains most, for ovbench's kernel, which rounds activations to 8 bits.
calibration:
  samples: 32
  length: 128
quantize:
  scheme: int4-fitted
  bits: 4.695
  five_bits: true
  damping: 0.2
  tuning_epochs: 0
  head: true
runtime:
  kernel: packed
