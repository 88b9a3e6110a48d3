# SmolLM2-135M-Instruct at 99M, for chat and arithmetic.
#   stillhouse shrink HuggingFaceTB/SmolLM2-135M-Instruct --size 99M --data data/oasst1/train.jsonl \
#       --data data/self_instruct/train.json --data data/gsm8k/train.jsonl --tokens 131072 --output runs/shrunk/text
#   stillhouse train recipes/shrink-text.yaml
#   stillhouse eval runs/shrink-text data/oasst1/validation.jsonl
output: runs/shrink-text
model:
  name: runs/shrunk/text
teacher:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  tasks:
    chat: {train: data/oasst1/train.jsonl, share: 0.6}
    instructions: {train: data/self_instruct/train.json, share: 0.3}
    arithmetic: {train: data/gsm8k/train.jsonl, share: 0.1}
  mix: data/wikitext2/train.txt  # has more of the words that were cut than the chats do
  mix_share: 0.2
  validation_share: 0
  max_length: 384
  max_unusable: 0.3
train: {max_steps: 90}
