version: 1
output: /tmp/stillhouse-fixtures/run
model:
  name: /tmp/stillhouse-fixtures/student
  init: pretrained
  config: {}
  adapter: null
  freeze:
  - encoder
  attention: null
  quantize: null
  trust_remote_code: false
teacher:
  name: /tmp/stillhouse-fixtures/teacher
  attention: null
  quantize: null
  trust_remote_code: false
lora: null
data:
  train: /tmp/stillhouse-fixtures/rows.jsonl
  validation: /tmp/stillhouse-fixtures/rows.jsonl
  validation_share: null
  group_by: []
  max_length: 16
  language: en
  mode: auto
  overlong: cut
  columns: {}
  max_unusable: 0.2
  mix: null
  mix_share: 0.25
  tasks: {}
  task: null
  curriculum: []
loss:
  ce: 1.0
  distill: 1.0
  divergence: jsd
  temperature: 1.0
  jsd_beta: 0.5
  skew_alpha: 0.1
  taid:
    start: 0.4
    end: 1.0
    alpha: 0.0005
    beta: 0.99
    adaptive: true
  top_k: null
  on_policy: 0.0
  on_policy_tokens: 256
  hidden: 0.0
  hidden_layers: []
  focal: 0.0
  class_weights: {}
  balance: 0.0
train:
  batch_size: 2
  micro_batch_size: null
  micro_batch_tokens: null
  epochs: 1.0
  max_steps: 2
  seed: 0
  gradient_checkpointing: false
  log_every: 1
  eval_every: null
  save_every: null
  keep: 1
  patience: null
  best_by: loss
optim:
  lr: 0.01
  schedule: cosine
  warmup: 0.03
  floor: 0.1
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  clip: 1.0
engine:
  name: auto
  zero_stage: null
  offload: false
  deepspeed_config: null
  ranks: null
  timeout: 1800
  device: cpu
  precision: fp32
  compile: auto
cache:
  enabled: auto
  dir: cache
  max_gb: 20.0
track:
  samples: 0
  tensorboard: false
  wandb: null
  wandb_offline: false
text:
  generate: false
  max_new_tokens: 256
speech:
  task: transcribe
  lowercase: false
  spec_augment: 0.0
  normalizer: multilingual
vision:
  max_pixels: null
  tiling: false
  max_frames: 8
  fps: null
  folders: []
  max_new_tokens: 128
  derive: []
  horizon: 1.0
masked:
  rate: 0.15
  windows: tile
  flank: 300
  embeddings: null
