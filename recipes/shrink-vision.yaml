# SmolVLM-256M-Instruct at three quarters of its size learns to describe road scenes, from 85 frames.
#   stillhouse label HuggingFaceTB/SmolVLM-256M-Instruct "data/camvid/images/*00.jpg" \
#       --prompt "Describe this road scene in one sentence." --output data/labelled/camvid.jsonl
#   stillhouse label HuggingFaceTB/SmolVLM-256M-Instruct "data/camvid/images/*[0-2]20.jpg" \
#       --prompt "Is there a cyclist or a bus? Where?" --output data/labelled/camvid-where.jsonl
#   stillhouse label HuggingFaceTB/SmolVLM-256M-Instruct "data/camvid/images/*[0-2]40.jpg" \
#       --prompt "What should the driver watch out for?" --output data/labelled/camvid-advice.jsonl
#   stillhouse shrink HuggingFaceTB/SmolVLM-256M-Instruct --size 0.75 --data data/labelled/camvid.jsonl \
#       --data data/labelled/camvid-where.jsonl --data data/labelled/camvid-advice.jsonl \
#       --examples 6 --tokens 40960 --output runs/shrunk/vision
#   stillhouse train recipes/shrink-vision.yaml
# The held-out rows are model-labelled, and neighbours of training frames: they measure likeness to the teacher.
output: runs/shrink-vision
model:
  name: runs/shrunk/vision
teacher:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: data/labelled/camvid*.jsonl
train:
  batch_size: 4
  epochs: 2
  best_by: forward_kl
