# Stage A of two: questions about general driving frames. See docs/vision.md, and docs/datasets.md for the data.
output: runs/driving-a
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
lora:
  rank: 16
data:
  tasks:
    timeofday:
      train: data/bdd100k/timeofday_train.jsonl
      validation: data/bdd100k/timeofday_validation.jsonl
      prompt: "Answer with one of: daytime, night, dawn/dusk."
      share: 0.25
    pedestrian:
      train: data/bdd100k/pedestrian_train.jsonl
      validation: data/bdd100k/pedestrian_validation.jsonl
      prompt: Answer yes or no.
    car:
      train: data/camvid/train.jsonl
      validation: data/camvid/validation.jsonl
      prompt: Answer yes or no.
    # With BDD100K's own label files, this adds weather, road type and light:
    # scene:
    #   train: data/bdd100k/labels/bdd100k_labels_images_train.json
    #   validation: data/bdd100k/labels/bdd100k_labels_images_val.json
vision:
  max_new_tokens: 24
train:
  batch_size: 8
  epochs: 1
optim:
  lr: 3e-4
