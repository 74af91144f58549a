description: Pruned to 70% zeros in the windowed pattern, each block refitted, then w8a8.
calibration:
  samples: 144
  fewest_samples: 32
  length: 256
prune:
  method: admm
  sparsity: 0.7
  pattern: windowed
  by_influence: true
  by_role: true
recover:
  epochs: 1
quantize:
  scheme: w8a8
runtime:
  sparse_decompression_rate: 0.6
