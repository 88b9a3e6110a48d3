# A larger classifier from 5 rows a class: the teacher of classify-distil.yaml.
output: runs/classify-teacher
model:
  name: sentence-transformers/all-MiniLM-L12-v2
data:
  train: data/banking77/seed.csv
