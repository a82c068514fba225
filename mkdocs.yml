site_name: fasttrees
theme: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - Estimators: [boosting.md, losses.md, forests.md, trees.md, bart.md]
  - Data: [tables.md, scaling.md, dask.md]
  - explaining.md
  - Deployment: [models.md, onnx.md, file-format.md, runtime.md]
  - Other libraries: [moving.md, importing.md, integrations.md]
  - backend.md
  - reference.md
  - benchmarks.md
  - internals.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/griffe_extension.py]
            filters: ["!^_"]
            # Import the package instead of parsing it, because fill_docstring completes the
            # docstrings at import time.
            force_inspection: true
            inherited_members: true
            show_bases: false
            show_root_heading: true
            show_source: false
