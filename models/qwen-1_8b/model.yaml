description: A Llama-style stand-in for Qwen-1.8B, with synthetic weights.
stand_in_for: Qwen-1.8B
variants: [w8a8, w8a8-sparse70]
config:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 5504
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 16
  vocab_size: 151936
  max_position_embeddings: 8192
  tie_word_embeddings: false
