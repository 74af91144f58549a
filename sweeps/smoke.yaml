description: A toy model through GenAI, benchmark_app and both kernels, in a few minutes.
models: [tiny-llama]
recipes: [fp32, w8a8, w8a8-sparse70]
workloads: [step, generate]
input_lengths: [32]
output_lengths: [8]
rounds: 2
seconds: 0
