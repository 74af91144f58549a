description: Qwen2.5-3B, with synthetic weights.
variants: [w8a8, w8a8-sparse70]
config:
  model_type: qwen2
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 2
  vocab_size: 151936
  max_position_embeddings: 32768
  tie_word_embeddings: true
