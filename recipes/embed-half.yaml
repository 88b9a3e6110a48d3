# An embedding model at half its size learns from scored pairs, and from the model that it was cut from.
#   stillhouse shrink sentence-transformers/all-MiniLM-L12-v2 --size 0.5 --data data/stsb/train.csv \
#       --output runs/shrunk/all-MiniLM
#   stillhouse train recipes/embed-half.yaml
output: runs/embed-half
model:
  name: runs/shrunk/all-MiniLM
teacher:
  name: sentence-transformers/all-MiniLM-L12-v2
data:
  train: data/stsb/train.csv
train: {epochs: 1}
