description: As w8a8-sparse70, with an hour of distillation from the dense model.
calibration:
  samples: 144
  length: 256
prune:
  method: admm
  sparsity: 0.7
  pattern: windowed
  by_influence: true
  by_role: true
recover:
  epochs: 1
distill:
  minutes: 60
quantize:
  scheme: w8a8
runtime:
  sparse_decompression_rate: 0.6
