description: MPT-7B, with synthetic weights.
variants: [w8a8, w8a8-sparse70]
config:
  model_type: mpt  # Its defaults are ALiBi and no biases.
  d_model: 4096
  n_layers: 32
  n_heads: 32
  expansion_ratio: 4
  vocab_size: 50432
  max_seq_len: 2048
  tie_word_embeddings: true
