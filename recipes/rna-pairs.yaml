# Learns base pairs from ArchiveII's structures, starting from the model of rna-rfam.yaml. Train that recipe first.
output: runs/rna-pairs
model:
  name: runs/rna-rfam
  head: pairs
data:
  train: data/archiveii/train.csv
  validation: data/archiveii/validation.csv
train: {batch_size: 8, micro_batch_tokens: 512, epochs: 3, log_every: 10}
optim: {lr: 5e-3, warmup: 0.03, betas: [0.9, 0.98]}
