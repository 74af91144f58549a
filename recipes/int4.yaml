description: 4-bit weights in groups of 64, with NNCF's AWQ and scale estimation.
calibration:
  samples: 16
  length: 512
quantize:
  scheme: int4
  group_size: 64
  awq: true
  scale_estimation: true
