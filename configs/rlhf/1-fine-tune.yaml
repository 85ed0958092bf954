# The first of three steps: a model learns to go on with film reviews, of either sentiment.
# REVIEWS names the folder that make_rows.py has written.
name: reviews
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: ${REVIEWS}/reviews.jsonl
  eval_fraction: 0.2
train:
  epochs: 1
evaluate:
  metrics: [perplexity]
