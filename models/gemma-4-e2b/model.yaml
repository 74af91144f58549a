description: The text model of Gemma 4 E2B, with synthetic weights.
variants: [w4a8]
config:
  model_type: gemma4_text
  hidden_size: 1536
  intermediate_size: 6144
  num_hidden_layers: 35
  num_attention_heads: 8
  num_key_value_heads: 1
  vocab_size: 262144
  max_position_embeddings: 131072
  tie_word_embeddings: true
  head_dim: 256
  global_head_dim: 512
  sliding_window: 512
  num_kv_shared_layers: 20
  use_double_wide_mlp: true
  hidden_size_per_layer_input: 256
  vocab_size_per_layer_input: 262144
  final_logit_softcapping: 30.0
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention]
