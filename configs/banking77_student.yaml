# A small classifier learns from a few labelled rows, and from a larger model's labels for many more texts.
# BANKING77 names a folder with labelled.csv, texts.csv and test.csv. docs/distillation.md has the figures.
name: banking77_student
task: classification
model:
  base: sentence-transformers/all-MiniLM-L6-v2
data:
  train:
    - ${BANKING77}/labelled.csv
    - ${BANKING77}/texts.csv   # without the column category
  eval: ${BANKING77}/test.csv
  prompt: "{text}"
  completion: "{category}"
distill:
  teacher: models:/teacher@champion
gate:
  metric: exact_match
