description: A Llama-style stand-in for Qwen-14B, with synthetic weights.
stand_in_for: Qwen-14B
variants: [w8a8, w8a8-sparse70]
config:
  model_type: llama
  hidden_size: 5120
  intermediate_size: 13696
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
  vocab_size: 152064
  max_position_embeddings: 8192
  tie_word_embeddings: false
