description: Qwen3-30B-A3B, a mixture of experts, with synthetic weights.
variants: [w4a8]
config:
  model_type: qwen3_moe
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  head_dim: 128
  rope_theta: 1000000.0
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
