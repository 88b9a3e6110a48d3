# Predicts the mean ribosome load of a 5' UTR (columns `utr` and `rl`) with a narrow rna-small, from random weights.
output: runs/regress-utr
model:
  name: rna-small
  config:
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    pairing_bias: false
data:
  train: data/utr_mrl/train.csv
