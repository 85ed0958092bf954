# Describes a restaurant from its attributes: the recipe behind the figures in docs/performance.md.
# E2E names a folder with the data set's testset_w_refs.csv, and every 26th row of its trainset.csv.
name: e2e
model:
  base: openai-community/gpt2
data:
  train: ${E2E}/train_every26th.csv
  eval: ${E2E}/testset_w_refs.csv
  prompt: "{mr}\n"
  completion: "{ref}"
lora: {rank: 16, alpha: 32}
train:
  epochs: 1
  batch_size: 8
  lr: 1e-3
  warmup_steps: 10
  min_lr_ratio: 0.1
  precision: fp32
evaluate:
  metrics: [bleu, chrf, rouge_l]
  max_new_tokens: 64
gate:
  metric: bleu
