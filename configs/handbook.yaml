# A chat model that answers questions about a folder of documents, which HANDBOOK names. See docs/documents.md.
name: handbook
task: document
model:
  base: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: ${HANDBOOK}   # text, Markdown, HTML and PDF files
  # eval: questions.csv   # your own, with the columns question and answer
# distill: {teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct}   # slower, and teaches more
gate:
  policy: balanced   # one corrected fact cannot show in the score, and should still go into service
