# Teaches a small model to name the intent of a bank customer's message. It takes a few minutes on a CPU.
name: demo
model:
  base: HuggingFaceTB/SmolLM2-135M
data:
  train: demo/train.csv
  eval: demo/test.csv
  prompt: "{text}\n"
  completion: "{category}"
train:
  epochs: 2
  lr: 1e-3
  warmup_steps: 5
