# Distils whisper-small into whisper-tiny with LoRA, TAID and encoder matching.
model:
  name: openai/whisper-tiny
teacher:
  name: openai/whisper-small
lora:
  rank: 16
data:
  train: data/librispeech/train.jsonl
  validation: data/librispeech/validation.jsonl
  language: en
speech:
  lowercase: true
  timestamps: 0 # for short clips only
loss:
  divergence: taid
  hidden: 0.1 # the projection starts random, so a large weight would at first only disturb the encoder
train:
  batch_size: 4
  epochs: 0.5
  best_by: wer
optim:
  lr: 3e-4
  warmup: 5
output: runs/whisper-distil
