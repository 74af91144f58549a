description: A toy model through both OpenVINO engines and both kernels, in a few minutes.
models: [tiny-llama]
recipes: [fp32, w8a8, w8a8-sparse70]
engines: [benchmark_app, openvino]
input_lengths: [32]
output_lengths: [8]
rounds: 2
seconds: 0
