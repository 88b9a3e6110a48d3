# Teaches whisper-tiny spoken digits with LoRA, while a quarter of each update is general speech.
model:
  name: openai/whisper-tiny
lora:
  rank: 16
data:
  train: data/fsdd/train.jsonl
  mix: data/librispeech/train.jsonl
  mix_share: 0.25
  validation:
    digits: data/fsdd/validation.jsonl
    general: data/librispeech/validation.jsonl
  language: en
speech:
  lowercase: true
  timestamps: 0 # for short clips only
  spec_augment: 0.15 # the training speakers' digits are otherwise too easy to learn from
train:
  batch_size: 8
  max_steps: 75
  best_by: wer
optim:
  lr: 8e-4
  warmup: 5
output: runs/whisper-digits
