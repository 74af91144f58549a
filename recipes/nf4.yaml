description: 4-bit NormalFloat weights in groups of 64, without calibration.
quantize:
  scheme: nf4
  group_size: 64
