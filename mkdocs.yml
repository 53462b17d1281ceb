site_name: BIMIM
site_dir: build/site
strict: true
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            heading_level: 3
nav:
  - Overview: index.md
  - tutorial.md
  - Manual:
      - imagery.md
      - stac.md
      - public-shards.md
      - pretraining.md
      - finetuning.md
      - encoders.md
      - scores.md
      - maps.md
      - trust.md
      - labelling.md
      - area.md
      - hyperspectral.md
      - radar.md
      - time-series.md
      - change.md
      - sharing.md
      - gpu.md
      - cluster.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - model.md
      - bimim-tiny-s2.md
      - results.md
      - speed.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
