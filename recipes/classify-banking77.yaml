# Routes customer messages to 77 intents. The columns are `text` and `category`; everything else is derived.
output: runs/classify-banking77
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: data/banking77/train.csv
