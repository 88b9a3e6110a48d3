# Halves whisper-base's decoder, and distils it on the teacher's own transcripts. No human transcript is trained on.
#   stillhouse label openai/whisper-base 'data/librispeech/train/**/*.flac' --output labels/librispeech.jsonl data.language=en
#   stillhouse shrink openai/whisper-base --layers 3 --data labels/librispeech.jsonl --examples 8 --output students/whisper-half
#   stillhouse train recipes/whisper-half.yaml
model:
  name: students/whisper-half
  # The encoder is the teacher's, so it runs once for each clip. A few thousand words cannot improve the embedding.
  freeze: [encoder, embed_tokens]
teacher:
  name: openai/whisper-base
data:
  train: labels/librispeech.jsonl
  validation:
    librispeech: data/librispeech/validation.jsonl
    excerpts80: data/excerpts80/validation.csv
  language: en
speech:
  lowercase: true
  normalizer: english
train:
  batch_size: 4
  epochs: 4
  eval_every: 1000 # only before and after, so that the human transcripts choose nothing
optim:
  lr: 2e-4
  warmup: 10
output: runs/whisper-half
