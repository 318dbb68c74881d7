# Maths, code and tool use in every step. It needs bubblewrap, and the files of GSM8K and HumanEval. See docs/mix.md.
#   DATA=folder torchrun --nproc_per_node=8 train.py configs/mix.yaml
output_dir: runs/mix
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
task:
  name: mix
  tasks:
    maths:
      name: prompts
      weight: 2
      train_file: ${env:DATA}/gsm8k/train.jsonl[:80%]
      eval_file: ${env:DATA}/gsm8k/test.jsonl
      columns: {prompt: question, completion: answer}
      system_prompt: "Work through the problem. End with a line that holds #### and the final number."
      rewards: {accuracy: final_number}
    code:
      name: code
      train_file: ${env:DATA}/humaneval/HumanEval.jsonl.gz[32:]
      eval_file: ${env:DATA}/humaneval/HumanEval.jsonl.gz[:32]
      rollout: {max_new_tokens: 512}
    calculator:
      name: prompts
      train_file: ${env:DATA}/gsm8k/train.jsonl[80%:]
      eval_file: ${env:DATA}/gsm8k/test.jsonl
      columns: {prompt: question, completion: answer}
      environment: ../examples/calculator.py:Calculator
      rewards: {accuracy: final_number}
      rollout: {turns: 6, max_new_tokens: 192, max_model_len: 2048}
objective: {name: grpo}
rollout: {group_size: 8, max_new_tokens: 384}
train: {steps: 300, prompts_per_step: 32, lr: 1e-6, warmup_steps: 10}
eval: {every: 50, metric: rewards/accuracy}   # the mean over tasks. The code task's whole reward goes up to 2.1.
