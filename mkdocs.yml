site_name: graphcap
site_description: CUDA graphs for NVIDIA Warp and PyTorch steps, with the results of eager execution
use_directory_urls: false  # so that the built site can be read from disk, without a server

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.top
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# The pages are also read as plain Markdown, so they use no syntax beyond tables and fenced code.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # it reads the source, and so needs neither Warp nor torch
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - A Warp solver: howto/warp-solver.md
      - An RL environment: howto/environment.md
      - A training loop: howto/training.md
      - Decoding: howto/decoding.md
      - A step that does not gain: howto/no-gain.md
      - Other people's classes: howto/other-classes.md
      - Testing: howto/testing.md
      - Migrating: howto/migrating.md
  - Concepts:
      - concepts/model.md
      - concepts/guards.md
      - concepts/host-work.md
      - concepts/torch.md
      - concepts/training.md
      - concepts/loops.md
      - concepts/fusion.md
      - concepts/scheduling.md
      - concepts/costs.md
      - concepts/memory.md
      - concepts/comparison.md
  - Reference:
      - reference/api.md
      - reference/command.md
      - reference/environment-variables.md
      - reference/reports.md
      - reference/errors.md
      - reference/replay-python.md
      - reference/replay-torch.md
      - reference/bridge.md
      - reference/limits.md
      - benchmarks.md
  - Development:
      - architecture.md
