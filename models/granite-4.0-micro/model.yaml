description: Granite 4.0 Micro, with synthetic weights.
variants: [w4a8]
config:
  model_type: granitemoehybrid
  hidden_size: 2560
  intermediate_size: 8192
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 8
  vocab_size: 100352
  max_position_embeddings: 131072
  tie_word_embeddings: true
  shared_intermediate_size: 8192
  num_local_experts: 0
  num_experts_per_tok: 0
  position_embedding_type: rope
  attention_multiplier: 0.015625
  logits_scaling: 10
  embedding_multiplier: 12
  residual_multiplier: 0.22
  layer_types: [attention, attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention, attention, attention]
