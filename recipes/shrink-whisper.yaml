# whisper-base at 50M with a window of 16 seconds, from bare recordings. No human transcript is trained on.
#   stillhouse label openai/whisper-base 'data/librispeech/train/**/*.flac' --output labels/librispeech.jsonl data.language=en
#   stillhouse shrink openai/whisper-base --size 50M --window 16 --vocabulary 34560 \
#       --data labels/librispeech.jsonl --examples 8 --output runs/shrunk/whisper data.language=en
#   stillhouse train recipes/shrink-whisper.yaml
#   stillhouse eval runs/shrink-whisper data/librispeech/validation.jsonl
output: runs/shrink-whisper
model:
  name: runs/shrunk/whisper
teacher:
  name: openai/whisper-base
data:
  train: labels/librispeech.jsonl
  validation_share: 0
  language: en
speech: {timestamps: 0} # for short clips only
train: {batch_size: 4}
