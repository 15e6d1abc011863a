site_name: streampack
strict: true
use_directory_urls: false
hooks: [docs/root_pages.py]
exclude_docs: |
  *.py
  requirements.txt
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Guides:
      - getting-started.md
      - data.md
      - mixtures.md
      - conversations.md
      - bert.md
      - slurm.md
      - many-gpus.md
      - frameworks.md
      - troubleshooting.md
      - migrating.md
  - Look it up:
      - reference.md
      - rules.md
      - glossary.md
      - benchmarks.md
      - how-it-works.md
      - CHANGELOG.md
      - ARCHITECTURE.md
