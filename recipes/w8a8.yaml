description: 8-bit weights, and 8-bit activations wherever they measure as harmless.
calibration:
  samples: 16
  length: 512
quantize:
  scheme: w8a8
  smooth_alpha: 0.5
  overflow_fix: true
  max_activation_error: 0.015
