description: Pruned to 50% zeros in the windowed pattern, each block refitted, then w8a8.
calibration:
  samples: 72
  fewest_samples: 16
  length: 512
prune:
  method: admm
  sparsity: 0.5
  pattern: windowed
  by_influence: true
  by_role: true
recover:
  epochs: 1
  learning_rate: 0.02
quantize:
  scheme: w8a8
