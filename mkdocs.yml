site_name: dosna_like
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - datasets.md
      - files.md
      - computing.md
      - images.md
      - growing.md
      - tables.md
      - training.md
      - command-line.md
      - clusters.md
      - moving.md
  - In depth:
      - reference.md
      - guarantees.md
      - performance.md
      - format.md
      - architecture.md
