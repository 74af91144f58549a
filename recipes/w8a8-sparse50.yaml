description: Pruned to 50% zeros in the windowed pattern, each block refitted, then w8a8.
calibration:
  samples: 144
  length: 256
prune:
  method: admm
  sparsity: 0.5
  pattern: windowed
recover:
  epochs: 1
quantize:
  scheme: w8a8
