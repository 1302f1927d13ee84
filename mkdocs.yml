site_name: dlimp
site_description: The data layer for robot learning
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

hooks: [scripts/site_pages.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, dlimp, examples]
not_in_nav: examples/*

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list

nav:
  - Home: index.md
  - Start:
      - install.md
      - Tutorial: tutorial.md
  - Train:
      - lerobot.md
      - trainers.md
      - loading.md
      - tables.md
      - trajectories.md
      - images.md
      - statistics.md
      - mixing.md
      - recipes.md
      - training.md
      - buckets.md
      - scaling.md
      - migration.md
  - Make a dataset:
      - curating.md
      - commands.md
      - converting.md
      - writing.md
  - Reference:
      - reference.md
      - formats.md
      - limits.md
      - performance.md
      - changelog.md
  - Develop:
      - contributing.md
      - architecture.md
