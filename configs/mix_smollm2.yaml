# mix.yaml at a size for a CPU, to see the parts work together. This model is too small to learn much from it.
#   DATA=folder torchrun --nproc_per_node=2 train.py configs/mix_smollm2.yaml
extends: mix.yaml
output_dir: runs/mix_smollm2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  tasks:
    code:
      rollout: {max_new_tokens: 128}
    calculator:
      rollout: {turns: 3, max_new_tokens: 64}
      # SmolLM2's own chat template leaves tools out. This one has the same turns, and shows the model a call.
      chat_template_kwargs:
        chat_template: |-
          {%- if tools -%}
          <|im_start|>system
          You can call these tools: {{ tools | tojson }}<|im_end|>
          <|im_start|>user
          What is 6 times 7? Use the calculator for each step, and then state the result.<|im_end|>
          <|im_start|>assistant
          <tool_call>{"name": "calculate", "arguments": {"left": 6, "operation": "*", "right": 7}}</tool_call><|im_end|>
          <|im_start|>tool
          42<|im_end|>
          <|im_start|>assistant
          The result is 42.<|im_end|>{{ '\n' }}
          {%- endif -%}
          {%- for message in messages -%}
          <|im_start|>{{ message.role }}
          {{ message.content }}
          {%- for call in message.tool_calls or [] -%}
          <tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>
          {%- endfor -%}
          <|im_end|>{{ '\n' }}
          {%- endfor -%}
          {%- if add_generation_prompt -%}
          <|im_start|>assistant{{ '\n' }}
          {%- endif -%}
rollout: {group_size: 4, max_new_tokens: 128}
train: {steps: 4, prompts_per_step: 4, warmup_steps: 0}
eval: {every: 4, max_examples: 4}
