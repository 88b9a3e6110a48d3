# SmolLM2 teaches distilgpt2, which has another tokenizer and no chat template.
model:
  name: distilbert/distilgpt2
teacher:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/oasst1/train.jsonl
  validation:
    chats: data/oasst1/validation.jsonl
    instructions: data/self_instruct/validation.json
  max_length: 192
train:
  max_steps: 30
optim:
  lr: 1e-4
output: runs/cross-tokenizer
