description: Granite 4.0 H Tiny, a mixture of experts with Mamba layers, with synthetic weights.
variants: [w4a8]
config:
  model_type: granitemoehybrid
  hidden_size: 1536
  intermediate_size: 512
  num_hidden_layers: 40
  num_attention_heads: 12
  num_key_value_heads: 4
  vocab_size: 100352
  max_position_embeddings: 131072
  tie_word_embeddings: true
  shared_intermediate_size: 1024
  num_local_experts: 64
  num_experts_per_tok: 6
  position_embedding_type: nope
  attention_multiplier: 0.0078125
  logits_scaling: 6
  embedding_multiplier: 12
  residual_multiplier: 0.22
  mamba_n_heads: 48
  mamba_d_state: 128
  layer_types: [mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba,
    mamba, attention, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba, attention, mamba,
    mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba]
