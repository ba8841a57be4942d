site_name: Roost
site_dir: build/manual
strict: true
use_directory_urls: false # So that the pages open from the disk.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default fonts come from another host.
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - mkdocs-click
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options: # One entry of Args may describe several parameters.
              {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "!^F$"] # F is a type variable.
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Training:
      - training/language-models.md
      - training/data.md
      - training/your-loop.md
      - training/converting.md
      - gpus.md
      - training/diloco.md
      - training/other-launchers.md
      - training/torchft.md
  - Running a job:
      - training/running.md
      - training/faults.md
      - training/checkpoints.md
      - training/dashboard.md
  - Clusters:
      - clusters/overview.md
      - clusters/slurm.md
      - clusters/kubernetes.md
      - clusters/skypilot.md
      - clusters/doctor.md
      - clusters/security.md
  - Actors:
      - actors/basics.md
      - actors/supervision.md
      - actors/hosts.md
      - actors/rdma.md
      - actors/tensors.md
      - actors/rl.md
      - actors/cpp.md
      - actors/monarch.md
  - Reference:
      - reference/commands.md
      - reference/environment.md
      - reference/run-folder.md
      - reference/limits.md
      - Python API:
          - reference/api/index.md
          - reference/api/ft.md
          - reference/api/actor.md
          - reference/api/job.md
          - reference/api/tensor.md
          - reference/api/torchft.md
      - performance.md
      - glossary.md
  - architecture.md
