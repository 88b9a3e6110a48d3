cache.dir: cache
data.train: rows.jsonl
data.validation: rows.jsonl
engine.device: cpu
lora:
  rank: 1
  targets:
  - q_proj
  - v_proj
loss.hidden: 0.5
model.name: student
optim.lr: 0.01
output: run
teacher.name: teacher
track.samples: 0
train:
  batch_size: 2
  keep: 1
  max_steps: 2
vision.max_new_tokens: 3
