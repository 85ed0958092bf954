site_name: regraft
site_dir: build/site
strict: true
use_directory_urls: false   # The pages' own HTML links are relative to their files.
hooks: [docs/mkdocs_hook.py]
theme:
  name: material
  font: false   # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - README.md
  - Tutorials:
      - A classifier: docs/tutorials/classifier.md
      - A chat model: docs/tutorials/chat.md
      - A night on a schedule: docs/tutorials/schedule.md
      - Serving with feedback: docs/tutorials/feedback.md
  - Training:
      [docs/choosing.md, docs/data.md, docs/classifiers.md, docs/chats.md, docs/images.md, docs/embedders.md,
       docs/preferences.md, docs/rewards.md, docs/distillation.md, docs/documents.md, docs/models.md, docs/adapters.md,
       docs/scaling.md, docs/tuning.md]
  - Deciding: [docs/evaluation.md, docs/judges.md, docs/gate.md, docs/registry.md]
  - In production:
      [docs/scheduling.md, docs/nights.md, deployments/README.md, docs/mlflow.md, docs/serving.md, docs/feedback.md,
       docs/exports.md, docs/erasing.md, docs/troubleshooting.md]
  - Reference:
      [docs/commands.md, docs/python.md, docs/config.md, docs/reference.md, docs/runs.md, docs/glossary.md,
       docs/performance.md, docs/migrating.md]
  - The project: [docs/architecture.md, CONTRIBUTING.md, Sample rows: configs/demo/README.md]
