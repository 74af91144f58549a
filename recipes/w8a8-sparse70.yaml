description: SparseGPT to 70% zeros in the windowed pattern, then w8a8.
calibration:
  samples: 32
  length: 512
prune:
  method: sparsegpt
  sparsity: 0.7
  pattern: windowed
quantize:
  scheme: w8a8
  smooth_alpha: 0.5
  overflow_fix: true
  max_activation_error: 0.015
runtime:
  sparse_decompression_rate: 0.6
