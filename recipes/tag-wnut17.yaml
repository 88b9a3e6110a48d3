# Finds people, places, products and three other kinds of entity in social-media posts.
output: runs/tag-wnut17
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: data/wnut17/train.conll
  validation: data/wnut17/validation.conll
