description: Llama 2 13B, with synthetic weights.
variants: [w8a8, w8a8-sparse70]
config:
  model_type: llama
  hidden_size: 5120
  intermediate_size: 13824
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
  vocab_size: 32000
  max_position_embeddings: 4096
  tie_word_embeddings: false
