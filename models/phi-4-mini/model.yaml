description: Phi-4-mini, with synthetic weights.
variants: [w8a8, w4a8]
config:
  model_type: phi3
  hidden_size: 3072
  intermediate_size: 8192
  num_hidden_layers: 32
  num_attention_heads: 24
  num_key_value_heads: 8
  vocab_size: 200064
  max_position_embeddings: 131072  # Its long rope changes no size, and is left out.
  tie_word_embeddings: true
  partial_rotary_factor: 0.75
  pad_token_id: 199999
