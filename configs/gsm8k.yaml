# GRPO on your own file. This one expects GSM8K's columns, `question` and `answer`:
#   torchrun --nproc_per_node=8 train.py configs/gsm8k.yaml task.train_file=train.jsonl task.eval_file=test.jsonl
output_dir: runs/gsm8k
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
task:
  name: prompts
  train_file: gsm8k/train.jsonl
  eval_file: gsm8k/test.jsonl
  columns: {prompt: question, completion: answer}
  system_prompt: "Work through the problem. End with a line that holds #### and the final number."
  rewards:
    accuracy: final_number          # or your own: rewards.py:correct
    format: {function: format_pattern, weight: 0.1, args: {pattern: '#### *-?[\d,.]+\s*$'}}
objective: {name: grpo}
rollout: {group_size: 8, max_prompt_tokens: 512, max_new_tokens: 384}
train: {steps: 500, prompts_per_step: 32, lr: 1e-6, warmup_steps: 10}
eval: {every: 50, metric: eval/rewards/accuracy}
