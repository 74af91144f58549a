description: SparseGPT to 70% zeros in the windowed pattern, each block refitted, then w8a8.
calibration:
  samples: 64
  length: 512
prune:
  method: sparsegpt
  sparsity: 0.7
  pattern: windowed
recover:
  epochs: 2
quantize:
  scheme: w8a8
runtime:
  sparse_decompression_rate: 0.6
