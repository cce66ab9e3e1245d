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
  - Questions and answers: questions.md
  - How to:
      - Supervise any outputs: supervision.md
      - Train with the LightningModule: module.md
      - Train in your own loop: loops.md
      - Train from the command line: training.md
      - Come from MONAI or nnU-Net: migrating.md
      - Add side heads to a network: side-heads.md
      - Save memory with deferred heads: deferred.md
      - Exit early: exits.md
      - Compare runs: compare.md
      - Find bad samples: ranking.md
      - Log and clip gradients: gradients.md
      - Write a loss in NumPy: external.md
      - Train on many GPUs: distributed.md
      - Evaluate, predict, export: deploy.md
      - Fix a broken backward: troubleshooting.md
  - Recipes:
      - Your files: files.md
      - Segmentation: segmentation.md
      - Edge detection: edges.md
      - Keypoints: keypoints.md
      - Object detection: detection.md
      - Classification: classification.md
  - Reference:
      - deepsup: api.md
      - deepsup.losses: api-losses.md
      - deepsup.recipes: api-recipes.md
      - The losses' formulas: losses.md
      - Devices: devices.md
      - Limits: limits.md
      - Architecture: architecture.md
  - Results:
      - Accuracy: results.md
      - Speed and memory: performance.md
