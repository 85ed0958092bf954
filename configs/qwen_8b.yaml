# Chats on an 8B model, for one GPU or several. Not yet run on one: docs/scaling.md says what has been tested.
# CHATS names a file of OpenAI, ShareGPT or Alpaca rows.
name: qwen_8b
model:
  base: Qwen/Qwen3-8B
  # quantization: nf4   # In bf16 the weights alone take 16 GB.
data:
  train: ${CHATS}
  max_length: 4096
  chat_template_args: {enable_thinking: false}   # The rows have answers, and no thoughts before them.
train:
  batch_size: 32
  save_every_minutes: 10   # for machines that can be preempted
evaluate:
  metrics: [loss, rouge_l]
  limit: 1000
gate:
  metric: loss
