# Pretraining from random weights: SmolLM2's tokenizer and architecture, cut down to 7M parameters.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  init: random
  config:
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
data:
  train: data/tinyshakespeare/train.txt
  validation: data/tinyshakespeare/validation.txt
  max_length: 128
train:
  batch_size: 8
optim:
  lr: 3e-3
  weight_decay: 0.1
output: runs/pretrain-shakespeare
