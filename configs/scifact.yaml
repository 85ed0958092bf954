# An encoder learns to find the abstracts that bear on a scientific claim. docs/embedders.md has the figures.
# SCIFACT names the data set's BEIR folder: qrels/train.tsv is trained on, and qrels/test.tsv evaluated on.
name: scifact
task: embedding
model:
  base: sentence-transformers/all-MiniLM-L6-v2
data:
  train: ${SCIFACT}
embedding:
  temperature: 0.05   # the one that this model was trained with
  mine_negatives: 8
  group_size: 2
train:
  epochs: 3
  batch_size: 32
  lr: 5e-4
  precision: fp32
