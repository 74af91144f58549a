description: Pruned to 2 of every 4 weights, each block refitted, then 4 bits for ovbench's kernel.
calibration:
  samples: 72
  length: 512
prune:
  method: admm
  pattern: '2:4'
recover:
  epochs: 1
  learning_rate: 0.02
quantize:
  scheme: int4
  group_size: 64
  symmetric: true
runtime:
  kernel: sparse
