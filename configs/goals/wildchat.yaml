# Goal contexts for WildChat-1M (Zhao et al., 2024), from two vLLM servers:
#   vllm serve Qwen/Qwen3-32B --port 8000 --tensor-parallel-size 4
#   vllm serve Qwen/Qwen3-Embedding-8B --port 8001 --runner pooling
# configs/goals_qwen3_8b.yaml and configs/goals_qwen3_32b_lora.yaml train on the result.
output_dir: runs/goals/wildchat
prepare:
  source: allenai/WildChat-1M:train
  max_characters: 60000       # about half of the chat model's context
  malformed: drop
  max_conversations: 10000
  eval_conversations: 50
  test_conversations: 250
precompute:
  chat:
    server: &qwen3_32b
      base_url: http://127.0.0.1:8000/v1
      model: Qwen/Qwen3-32B
      concurrency: 128
      extra_body: {chat_template_kwargs: {enable_thinking: false}}
  embedding:
    server: {base_url: http://127.0.0.1:8001/v1, model: Qwen/Qwen3-Embedding-8B}
  good: {comparison_leader_weight: 2.0}
judge:
  run: runs/goals_qwen3_8b
  chat: {server: *qwen3_32b}
  max_prompt_tokens: 8192
