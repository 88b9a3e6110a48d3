# Fine-tunes whisper-tiny on short clips with the defaults, which keep its long-form decoding. To compare:
#   stillhouse train recipes/whisper-long-form.yaml
#   stillhouse train recipes/whisper-long-form.yaml speech.timestamps=0 output=runs/whisper-untimed
#   python benchmarks/long_form.py data openai/whisper-tiny runs/whisper-long-form runs/whisper-untimed
model:
  name: openai/whisper-tiny
data:
  train: data/librispeech/train.jsonl
  language: en
speech:
  lowercase: true
output: runs/whisper-long-form
