site_name: stillhouse
strict: true
hooks: [docs/source_links.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Models:
      - text.md
      - speech.md
      - vision.md
      - rna.md
      - task-models.md
      - models.md
  - Make it small:
      - distill.md
      - shrinking.md
      - labelling.md
      - distillation.md
      - cache.md
      - export.md
  - Training:
      - files.md
      - mixtures.md
      - lora.md
      - runs.md
      - reports.md
      - distributed.md
  - Reference:
      - commands.md
      - keys.md
      - from-trl.md
      - compatibility.md
      - design.md
  - Measurements:
      - results.md
      - performance.md
      - datasets.md
