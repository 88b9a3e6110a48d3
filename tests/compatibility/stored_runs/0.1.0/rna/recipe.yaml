cache.dir: cache
data.train: train.fasta
data.validation: validation.fasta
engine.device: cpu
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
