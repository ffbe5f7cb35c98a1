# The manual as a site. `make docs` builds it into build/site, and fails on any warning.
site_name: foveal
site_dir: build/site
use_directory_urls: false # so that the site also opens from disk
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/

nav:
  - Overview: index.md
  - Start:
      - start/install.md
      - start/first-steps.md
      - start/choosing.md
  - Guides:
      - guides/transformers.md
      - guides/pytorch.md
      - guides/flash-attention.md
      - guides/masks.md
      - guides/scores.md
      - guides/dense-to-sparse.md
      - guides/delayed-gradients.md
      - guides/reinforcement-learning.md
      - guides/distributed.md
      - guides/parallelism.md
      - guides/megatron.md
      - guides/torchtitan.md
      - guides/troubleshooting.md
  - Reference:
      - reference/attention.md
      - reference/decoding.md
      - reference/traced-functions.md
      - reference/mla.md
      - reference/sparse.md
      - reference/indexer.md
      - reference/blocks.md
      - reference/layer.md
      - reference/csa.md
      - reference/checkpoints.md
      - reference/contract.md
      - reference/flash-attention.md
      - reference/transformers.md
      - reference/transformers-packing.md
      - reference/transformers-models.md
      - reference/sparse-models.md
      - reference/delayed-gradients.md
      - reference/distributed.md
      - reference/parallelism.md
      - reference/context-parallelism.md
      - reference/megatron-specs.md
      - reference/dtensor.md
      - reference/command-line.md
      - reference/train.md
      - reference/benchmarks.md
      - reference/kernel-cache.md
      - reference/gpus.md
      - reference/cpp.md
  - Python API:
      - api/foveal.md
      - api/integrations.md
      - api/compat.md
      - api/layers.md
      - api/runtime.md
  - speed.md
  - status.md
  - Internals:
      - internals/architecture.md
      - internals/extending.md
      - internals/layers.md
      - internals/flash-kernels.md
      - internals/decode-kernels.md
      - internals/mask-planning.md
      - internals/sparse-kernels.md
      - internals/mla-kernels.md
      - internals/indexer-kernels.md
      - internals/portable-kernels.md
      - internals/variant-kernels.md
      - internals/cpu.md
      - internals/testing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  navigation_depth: 3

markdown_extensions:
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # The source is parsed, so the library need not be built.
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false # One entry may describe several arguments.
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
