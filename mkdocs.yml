site_name: fedlens
strict: true
site_dir: build/docs
use_directory_urls: false  # So that it opens from disk.
theme: {name: readthedocs, highlightjs: false}  # The highlighter would come from another host.
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
extra_css: [tables.css]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            filters: ["!^_"]
            show_root_toc_entry: false
            docstring_options: {warnings: false}
nav:
  - Start: [index.md, tutorial.md, choosing.md, glossary.md]
  - Daily use: [usage.md, data.md, outcomes.md, segmentation.md, audit.md, runs.md]
  - Training: [backbones.md, training.md, lesions.md, strategies.md, joining.md, studies.md, extending.md]
  - Evidence: [evaluation.md, conclusions.md, abstention.md, export.md]
  - Real sites: [privacy.md, deploy.md, hospital.md, site-tasks.md]
  - Figures: [results.md, benchmarks.md, papers.md]
  - Reference: [params.md, api.md, architecture.md]
