# SmolLM2-135M-Instruct at 99M, for chat and arithmetic.
#   stillhouse shrink HuggingFaceTB/SmolLM2-135M-Instruct --size 99M --data data/oasst1/train.jsonl \
#       --data data/gsm8k/train.jsonl --tokens 98304 --output runs/shrunk/text
#   stillhouse train recipes/shrink-text.yaml
#   stillhouse eval runs/shrink-text data/oasst1/validation.jsonl
output: runs/shrink-text
model:
  name: runs/shrunk/text
teacher:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  tasks:
    chat: {train: data/oasst1/train.jsonl, share: 0.8}
    arithmetic: {train: data/gsm8k/train.jsonl, share: 0.2}
  validation_share: 0
  max_length: 384
train: {max_steps: 56}
