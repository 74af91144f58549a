description: The text model of Mistral Small 3.2, with synthetic weights.
variants: [w4a8]
config:
  model_type: mistral
  hidden_size: 5120
  intermediate_size: 32768
  num_hidden_layers: 40
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 131072
  max_position_embeddings: 131072
  tie_word_embeddings: false
  head_dim: 128
  sliding_window: null
  rope_theta: 1000000000.0
