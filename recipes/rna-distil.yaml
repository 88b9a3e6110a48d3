# Distils the model of rna-archiveii.yaml into one an eighth of its size. Train that recipe first.
output: runs/rna-distil
model:
  name: rna-small
  head: language  # or the column of structures would train a base-pair model
  config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2}
teacher:
  name: runs/rna-archiveii
data:
  train: data/archiveii/train.csv
  validation: data/archiveii/validation.csv
  max_length: 132
  overlong: skip
  max_unusable: 0.7
train: {batch_size: 32, micro_batch_tokens: 2048, max_steps: 800, eval_every: 200, log_every: 10}
optim: {lr: 4e-3, warmup: 0.05, weight_decay: 0.1, betas: [0.9, 0.98]}
