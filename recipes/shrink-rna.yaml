# The whole way for a masked model: half the size of rna-archiveii.yaml's model.
# Sequences are their own targets, so there is nothing to label.
#   stillhouse train recipes/rna-archiveii.yaml
#   stillhouse shrink runs/rna-archiveii --size 0.5 --data data/archiveii/train.csv --examples 64 \
#       --output runs/shrunk/rna
#   stillhouse train recipes/shrink-rna.yaml
output: runs/shrink-rna
model:
  name: runs/shrunk/rna
  head: language  # or the column of structures would train a base-pair model
teacher:
  name: runs/rna-archiveii
data:
  train: data/archiveii/train.csv
  validation: data/archiveii/validation.csv
  max_length: 132
  overlong: skip
  max_unusable: 0.7
train: {batch_size: 32, micro_batch_tokens: 2048, max_steps: 400, eval_every: 200, log_every: 10}
optim: {lr: 2e-3, warmup: 0.05, weight_decay: 0.1, betas: [0.9, 0.98]}
