# The second step: a reward model learns to score a positive ending above a negative one.
name: reviews-reward
task: reward_model
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: ${REVIEWS}/pairs.jsonl
  eval_fraction: 0.2
