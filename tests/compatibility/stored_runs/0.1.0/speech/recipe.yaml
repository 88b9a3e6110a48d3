cache.dir: cache
data.language: en
data.train: rows.jsonl
data.validation: rows.jsonl
engine.device: cpu
loss.divergence: jsd
model.freeze:
- encoder
model.name: student
optim.lr: 0.01
output: run
teacher.name: teacher
track.samples: 0
train:
  batch_size: 2
  keep: 1
  max_steps: 2
