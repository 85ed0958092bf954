# The third step: the first one's champion is improved by GRPO, with the second one's champion as its reward.
# It has the first one's name, and so replaces that champion only if it beats it.
name: reviews
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: ${REVIEWS}/reviews.jsonl
  eval_fraction: 0.2
lora:
  continue_from: models:/reviews@champion
rl:
  rewards: ["models:/reviews-reward@champion"]
  max_new_tokens: 24
  kl: 0.05
train:
  max_steps: 30
  batch_size: 4
  lr: 2e-4
  warmup_steps: 2
evaluate:
  # A second opinion, which the model is not trained on.
  metrics: ["distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE"]
