description: Pruned to 50% zeros anywhere, each block refitted, then fitted 4 bits.
calibration:
  samples: 72
  fewest_samples: 16
  length: 512
prune:
  method: admm
  sparsity: 0.5
  pattern: unstructured
  by_influence: true
  by_role: true
recover:
  epochs: 1
  learning_rate: 0.02
quantize:
  scheme: int4-fitted
  bits: 4.6
  tuning_epochs: 0
runtime:
  kernel: packed
