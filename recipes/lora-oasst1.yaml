# LoRA fine-tuning on multi-turn chats, with loss on the replies only.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
data:
  train: data/oasst1/train.jsonl
  validation: data/oasst1/validation.jsonl
  max_length: 384
optim:
  lr: 5e-4
output: runs/lora-oasst1
