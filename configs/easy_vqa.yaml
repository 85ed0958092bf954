# Questions about drawn shapes. docs/images.md has what it reaches.
# EASY_VQA names a folder with train.jsonl and test.jsonl, whose rows have image, question and answer.
name: easy_vqa
model:
  base: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: ${EASY_VQA}/train.jsonl
  eval: ${EASY_VQA}/test.jsonl
  images: image
  prompt: "{question}"
  completion: "{answer}"
train:
  epochs: 1
gate:
  metric: vqa_accuracy
