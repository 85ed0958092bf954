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
    You write the first reply of a bank's support team, in one sentence that names the customer's problem. For example:
    Customer: My transfer has not arrived. Reply: Noted, we will look into your missing transfer today.
    Customer: Why was I charged twice? Reply: Noted, we will look into your double charge today.
    Customer: How do I get a new PIN? Reply: Noted, we will look into your new PIN today.
    Always reply in this form: Noted, we will look into your ... today.
evaluate:
  metrics: [rouge_l]
