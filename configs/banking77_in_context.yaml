# A language model becomes an in-context embedder that finds a message's intent. docs/embedders.md has the figures.
# BANKING77 names a folder with the data set's test.csv, and the first 30 training rows of each label.
name: banking77_in_context
task: embedding
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: ${BANKING77}/train_30shot.csv
  eval: ${BANKING77}/test.csv
  prompt: "{text}"
  completion: "{category}"
embedding:
  in_context: true
  instruction: Find the intent of this message to a bank.
train:
  epochs: 1
  batch_size: 32
  lr: 1e-3
  precision: fp32
