site_name: typedtd
site_description: Schema-first typed records for PyTorch
hooks: [docs/home.py]
exclude_docs: |
  /home.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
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
            filters: ["!^_", "^__(call|getitem)__$"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Records:
      - schemas.md
      - operations.md
      - ragged.md
  - Checks:
      - static-checking.md
      - contracts.md
  - Files and datasets:
      - files.md
      - storage.md
      - other-formats.md
  - Training:
      - nn.md
      - rl.md
      - distributed.md
      - store.md
  - Coming from tensordict:
      - from-tensordict.md
      - interop.md
  - performance.md
  - architecture.md
  - api.md
  - CHANGELOG.md
