description: 4-bit weights in groups of 64, for ovbench's kernel, which rounds activations to 8 bits.
calibration:
  samples: 16
  length: 512
quantize:
  scheme: int4
  group_size: 64
  awq: true
  scale_estimation: true
runtime:
  kernel: packed
