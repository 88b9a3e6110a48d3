# Pretrains a narrow rna-small (0.2M parameters) on Rfam, so that it carries over to families that it has not seen.
output: runs/rna-rfam
model:
  name: rna-small
  config:
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2
    local_init: true
    pairing_bias: false
    helix_flank: 4
data:
  train: data/rfam/train.fasta
  group_by: description  # the header's family: whole families are held out, and choose the best step
  max_length: 132
train: {batch_size: 32, micro_batch_tokens: 2048, max_steps: 2000, eval_every: 500, log_every: 10}
optim: {lr: 4e-3, warmup: 0.05, weight_decay: 0.1, betas: [0.9, 0.98]}
