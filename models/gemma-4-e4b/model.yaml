description: The text model of Gemma 4 E4B, with synthetic weights.
variants: [w4a8]
config:
  model_type: gemma4_text
  hidden_size: 2560
  intermediate_size: 10240
  num_hidden_layers: 42
  num_attention_heads: 8
  num_key_value_heads: 2
  vocab_size: 262144
  max_position_embeddings: 131072
  tie_word_embeddings: true
  head_dim: 256
  global_head_dim: 512
  sliding_window: 512
  num_kv_shared_layers: 18
  use_double_wide_mlp: false
  hidden_size_per_layer_input: 256
  vocab_size_per_layer_input: 262144
  final_logit_softcapping: 30.0
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention,
    sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention,
    sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    sliding_attention, full_attention]
