description: As w8a8, with each token scaled by its own largest value in the graph.
calibration:
  samples: 16
  length: 512
quantize:
  scheme: w8a8-dynamic
  smooth_alpha: 0.5
  overflow_fix: true
  max_activation_error: 0.015
