description: Pruned to 2 of every 4 weights, each block refitted, then fitted 4 bits for ovbench's kernel.
calibration:
  samples: 72
  fewest_samples: 16
  length: 512
prune:
  method: admm
  pattern: '2:4'
recover:
  epochs: 1
  learning_rate: 0.02
quantize:
  scheme: int4-fitted
  symmetric: true
  tuning_epochs: 0
runtime:
  kernel: sparse
