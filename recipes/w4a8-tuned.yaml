description: As w4a8, with eight times the text, and each block tuned against the float model.
calibration:
  samples: 64
  length: 512
quantize:
  scheme: int4-fitted
  bits: 4.6
  head: true
runtime:
  kernel: packed
