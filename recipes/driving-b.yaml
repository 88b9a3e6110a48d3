# Stage B of two: stage A's adapter goes on with accident data. Run driving-a.yaml first.
output: runs/driving-b
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  adapter: runs/driving-a
data:
  tasks:
    sequence:
      train: data/accidents/sequences_train.jsonl
      validation: data/accidents/sequences_validation.jsonl
      prompt: Answer yes or no.
    clip:
      train: data/accidents/clips_train.jsonl
      validation: data/accidents/clips_validation.jsonl
      prompt: Answer yes or no.
      weight: 0.5  # nearly all of these are "yes"
    # These two are made from each clip's accident_start_frame (vision.derive), with a difficulty for every row.
    accident:
      train: data/accidents/clips_train.jsonl
      validation: data/accidents/clips_validation.jsonl
    prediction:
      train: data/accidents/clips_train.jsonl
      validation: data/accidents/clips_validation.jsonl
      class_weights: {yes: 1.5}  # a missed accident costs more than a false alarm
    # Some of stage A, so that the adapter keeps it.
    timeofday:
      train: data/bdd100k/timeofday_train.jsonl
      validation: data/bdd100k/timeofday_validation.jsonl
      prompt: "Answer with one of: daytime, night, dawn/dusk."
      share: 0.15
  curriculum:
    - {until_epoch: 1, difficulties: [easy]}
    - {until_epoch: 3, difficulties: [easy, medium]}
    - {until_epoch: 5, difficulties: [easy, medium, hard]}
vision:
  derive: [accident, prediction]
  max_frames: 4
  max_new_tokens: 24
loss:
  focal: 2
train:
  batch_size: 8
  epochs: 6
optim:
  lr: 2e-4
