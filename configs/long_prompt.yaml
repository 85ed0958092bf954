# A chat model learns to follow a long system prompt without being sent it. See docs/distillation.md.
# CHATS names a file of prompts or conversations, which need no answers.
name: long_prompt
model:
  base: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: ${CHATS}
distill:
  max_new_tokens: 64
  context: |   # or a file, such as prompt.md
    You write the first reply of a bank's support team. Reply in one short sentence.
    Begin with the word "Noted", and say what the customer needs.
    Never ask for a PIN or a password, never promise a refund, and never give a phone number.
evaluate:
  metrics: [rouge_l]
