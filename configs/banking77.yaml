# All 77 intents from 30 examples each: the recipe behind the figures in docs/performance.md.
# BANKING77 names a folder with the data set's test.csv, and the first 30 training rows of each label.
name: banking77
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: ${BANKING77}/train_30shot.csv
  eval: ${BANKING77}/test.csv
  prompt: "{text}\n"
  completion: "{category}"
lora: {rank: 16, alpha: 32}
train:
  epochs: 1
  batch_size: 16
  lr: 1e-3
  warmup_steps: 10
  min_lr_ratio: 0.1
  precision: fp32
evaluate:
  metrics: [loss, exact_match]
  max_new_tokens: 16
