# The whole way for text: a 20-layer student of SmolLM2-135M-Instruct, from GSM8K's questions alone.
#   stillhouse label HuggingFaceTB/SmolLM2-135M-Instruct data/gsm8k/train.jsonl --output data/labelled/gsm8k.jsonl
#   stillhouse shrink HuggingFaceTB/SmolLM2-135M-Instruct --layers 20 --data data/labelled/gsm8k.jsonl \
#       --output runs/shrunk/text
#   stillhouse train recipes/shrink-text.yaml
#   stillhouse eval runs/shrink-text data/gsm8k/validation.jsonl teacher.name=HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/shrink-text
model:
  name: runs/shrunk/text
teacher:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/labelled/gsm8k.jsonl
  validation: data/gsm8k/validation.jsonl
train:
  eval_every: 100
  best_by: forward_kl
optim:
  lr: 3e-4  # well above fine-tuning's: the layers that are left have to fit together anew
