description: A Llama-style stand-in for Gemma 2B, with synthetic weights.
stand_in_for: Gemma 2B
variants: [w8a8, w8a8-sparse70]
config:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 16384
  num_hidden_layers: 18
  num_attention_heads: 8
  num_key_value_heads: 1
  head_dim: 256
  hidden_act: gelu_pytorch_tanh
  vocab_size: 256000
  max_position_embeddings: 8192
  tie_word_embeddings: true
