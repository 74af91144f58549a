description: The text model of Ministral 3 8B, with synthetic weights.
variants: [w4a8]
config:
  model_type: ministral3
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 34
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 131072
  max_position_embeddings: 262144
  tie_word_embeddings: false
  head_dim: 128
