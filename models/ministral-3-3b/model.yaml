description: The text model of Ministral 3 3B, with synthetic weights.
variants: [w4a8]
config:
  model_type: ministral3
  hidden_size: 3072
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 131072
  max_position_embeddings: 262144
  tie_word_embeddings: true
  head_dim: 128
