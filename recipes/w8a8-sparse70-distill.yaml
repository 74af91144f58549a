description: As w8a8-sparse70, with an hour of distillation from the dense model.
calibration:
  samples: 64
  length: 512
prune:
  method: sparsegpt
  sparsity: 0.7
  pattern: windowed
recover:
  epochs: 2
distill:
  minutes: 60
quantize:
  scheme: w8a8
runtime:
  sparse_decompression_rate: 0.6
