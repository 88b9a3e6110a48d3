# TAID from SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, mixed with cross-entropy on the worked answers.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: data/gsm8k/train.jsonl
  validation: data/gsm8k/validation.jsonl
loss:
  divergence: taid
optim:
  lr: 1e-4
output: runs/taid-gsm8k
