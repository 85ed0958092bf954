"""The data of the task `embedding`: queries with their passages, and the corpus that is searched."""
