description: A Llama-style stand-in for Baichuan2-7B, with synthetic weights.
stand_in_for: Baichuan2-7B
variants: [w8a8, w8a8-sparse70]
config:
  model_type: llama
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 125696
  max_position_embeddings: 4096
  tie_word_embeddings: false
