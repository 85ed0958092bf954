# Questions about radiology images, with a fifth of the images held out. docs/images.md has what it reaches.
# VQA_RAD names a folder with train.jsonl and test.jsonl, whose rows have image, question and answer.
name: vqa_rad
model:
  base: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  # Nearly every image of the published test file is in the training file too, so both are split anew.
  train: ["${VQA_RAD}/train.jsonl", "${VQA_RAD}/test.jsonl"]
  eval_fraction: 0.2
  images: image
  prompt: "{question}"
  completion: "{answer}"
train:
  epochs: 2
evaluate:
  metrics: [vqa_accuracy, anls]
gate:
  metric: vqa_accuracy
