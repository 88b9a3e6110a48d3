# Pretrains a narrow rna-small (0.8M parameters) on ArchiveII's sequences of at most 130 bases.
output: runs/rna-archiveii
model:
  name: rna-small
  head: language  # or the column of structures would train a base-pair model
  config: {hidden_size: 128, intermediate_size: 384, num_attention_heads: 4, num_key_value_heads: 2}
data:
  train: data/archiveii/train.csv
  validation: data/archiveii/validation.csv
  max_length: 132  # 130 bases and the two ends
  overlong: skip
  max_unusable: 0.7  # the longer sequences are left out on purpose
train: {batch_size: 32, micro_batch_tokens: 2048, max_steps: 1700, eval_every: 100, log_every: 10}
optim: {lr: 2e-3, warmup: 0.05, weight_decay: 0.1, betas: [0.9, 0.98]}
