description: SparseGPT to 2 of every 4 weights, each block refitted, then w8a8.
calibration:
  samples: 64
  length: 512
prune:
  method: sparsegpt
  pattern: '2:4'
recover:
  epochs: 2
quantize:
  scheme: w8a8
