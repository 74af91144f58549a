description: How much of its Open LLM Leaderboard scores Qwen2.5 keeps at W8A16. It takes days without a limit.
project: qwen2.5
run: w8a16-openllm
models: [Qwen/Qwen2.5-0.5B, Qwen/Qwen2.5-1.5B, Qwen/Qwen2.5-3B, Qwen/Qwen2.5-7B]
recipes: [bf16, w8a16]
timing: false
evaluations:
  - tasks: [openllm]
    batch_size: auto
    max_model_len: 4096
    add_bos_token: true
time_limit: 604800
