description: A toy with synthetic weights, for trying things out in seconds.
config:
  model_type: llama
  hidden_size: 256
  intermediate_size: 512
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  vocab_size: 1024
  max_position_embeddings: 2048
  tie_word_embeddings: true
