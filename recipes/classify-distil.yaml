# A small classifier learns from 5 labelled rows a class, and from its teacher on 9,562 texts without labels.
#   stillhouse train recipes/classify-teacher.yaml
#   stillhouse train recipes/classify-distil.yaml
output: runs/classify-distil
model:
  name: sentence-transformers/all-MiniLM-L6-v2
teacher:
  name: runs/classify-teacher
data:
  train: [data/banking77/seed.csv, data/banking77/unlabelled.txt]
train: {epochs: 1}
