# whisper-distil.yaml without its teacher: plain LoRA on the same clips, in the same order.
model:
  name: openai/whisper-tiny
lora:
  rank: 16
data:
  train: data/librispeech/train.jsonl
  validation: data/librispeech/validation.jsonl
  language: en
speech:
  lowercase: true
  timestamps: 0 # for short clips only
train:
  batch_size: 4
  epochs: 0.5
  best_by: wer
optim:
  lr: 3e-4
  warmup: 5
output: runs/whisper-finetune
