description: A Llama-style stand-in for ChatGLM3-6B, with synthetic weights.
stand_in_for: ChatGLM3-6B
variants: [w8a8, w8a8-sparse70]
config:
  model_type: llama
  hidden_size: 4096
  intermediate_size: 13696
  num_hidden_layers: 28
  num_attention_heads: 32
  num_key_value_heads: 2
  vocab_size: 65024
  max_position_embeddings: 8192
  tie_word_embeddings: false
