site_name: deepsup
site_description: Deep supervision for PyTorch and Lightning
use_directory_urls: false  # so that the site also opens from a folder
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search: {separator: '[\s\-_/.,:=()\[\]"`]+'}
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/docstrings.py]
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            separate_signature: true
            line_length: 100
            show_bases: false
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Supervise any outputs: supervision.md
      - Choose a loss: losses.md
      - Train with the LightningModule: module.md
      - Train and compare from the command line: training.md
      - Come from MONAI, nnU-Net or Hugging Face: migrating.md
      - Add side heads, exit early, save memory: side-heads.md
      - Log and clip gradients, in any loop: gradients.md
      - Train on many GPUs: distributed.md
      - Evaluate, predict, export: deploy.md
      - Find a broken backward or wrong labels: troubleshooting.md
  - Recipes:
      - Your files: files.md
      - Segmentation: segmentation.md
      - Edges, keypoints, boxes and classes: recipes.md
  - Reference:
      - Names: api.md
      - Accuracy: results.md
      - Speed and memory: performance.md
      - Limits and devices: limits.md
      - Architecture: architecture.md
