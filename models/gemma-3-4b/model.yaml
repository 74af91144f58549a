description: The text model of Gemma 3 4B, with synthetic weights.
variants: [w8a8, w4a8]
config:
  model_type: gemma3_text
  hidden_size: 2560
  intermediate_size: 10240
  num_hidden_layers: 34
  num_attention_heads: 8
  num_key_value_heads: 4
  vocab_size: 262208
  max_position_embeddings: 131072
  tie_word_embeddings: true
  head_dim: 256
  query_pre_attn_scalar: 256
  sliding_window: 1024
  rope_scaling: {rope_type: linear, factor: 8.0}
