site_name: truetune
site_description: Train language models with no silent mistakes, no wasted work, and the same result on any layout.
site_dir: build/site

theme:
  font: false  # so that reading the manual calls no other host
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Data: [data.md, templates.md, streaming.md, images.md]
  - Training: [training.md, verdict.md, adapters.md, models.md, pretraining.md, python.md, ui.md]
  - Rewards and teachers: [rewards.md, scoring.md, rl.md, agents.md, reward-models.md, distillation.md]
  - The result: [generation.md, export.md, quantization.md, verify.md]
  - Hardware: [memory.md, gpu.md, cpu.md, scaling.md, clusters.md, storage.md, performance.md]
  - Reference: [settings.md, api.md, migrating.md, architecture.md]
