description: The 7B cards in every type, with both KV types, on a short and a long prompt.
models: [mpt-7b, llama-2-7b, qwen2.5-7b, qwen-7b, gemma-7b, chatglm3-6b, baichuan2-7b]
recipes: [fp16, bf16, int8, int4, nf4, w8a8, w8a8-dynamic, w8a8-sparse70]
engines: [openvino]
kv_dtypes: [fp16, int8]
input_lengths: [32, 2016]
output_lengths: [32]
time_limit: 7200
delete_variants: true
