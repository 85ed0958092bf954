# DPO on PandaLM's human preference pairs: the recipe behind the figures in docs/preferences.md.
# PANDALM names a folder with pairs.jsonl, whose rows have prompt, chosen and rejected.
name: pandalm
task: preference
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${PANDALM}/pairs.jsonl
  eval_fraction: 0.2
  max_length: 512
preference: {loss: dpo, beta: 0.1}
train:
  epochs: 1
evaluate:
  max_new_tokens: 128
gate:
  policy: balanced
