# Chats on a 1B model, for one GPU. Not yet run on one: docs/scaling.md says what has been tested.
# CHATS names a file of OpenAI, ShareGPT or Alpaca rows. The model is gated: accept its terms, and set HF_TOKEN.
name: llama_1b
model:
  base: meta-llama/Llama-3.2-1B-Instruct
data:
  train: ${CHATS}
  max_length: 4096
train:
  batch_size: 32   # Epochs and the learning rate follow from the data, and the micro-batch from free memory.
evaluate:
  metrics: [loss, rouge_l]
  limit: 2000
gate:
  metric: loss
