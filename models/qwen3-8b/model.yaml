description: Qwen3-8B, with synthetic weights.
variants: [w8a8, w4a8]
config:
  model_type: qwen3
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  head_dim: 128
  rope_theta: 1000000.0
