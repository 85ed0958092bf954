# GRPO teaches a base model to go on with a film review in a positive way, with a classifier as its reward.
# REVIEWS names the folder that rlhf/make_rows.py has written. docs/rewards.md has the figures.
name: sentiment
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: ${REVIEWS}/prompts.jsonl
  eval_fraction: 0.2
rl:
  rewards: ["distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE"]
  max_new_tokens: 16
lora: {rank: 8, alpha: 16}
train:
  max_steps: 60
  batch_size: 4
  warmup_steps: 2
