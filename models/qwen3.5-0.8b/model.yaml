description: The text model of Qwen3.5-0.8B, with synthetic weights.
variants: [w4a8]
config:
  model_type: qwen3_5_text
  hidden_size: 1024
  intermediate_size: 3584
  num_hidden_layers: 24
  num_attention_heads: 8
  num_key_value_heads: 2
  vocab_size: 248320
  max_position_embeddings: 262144
  tie_word_embeddings: true
  head_dim: 256
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 16
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention, linear_attention, linear_attention,
    linear_attention, full_attention, linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention]
