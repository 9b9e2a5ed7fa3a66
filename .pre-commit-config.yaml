# The hooks use the versions in .venv, which `make install` creates.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, jupyter]
      - id: jupytext
        name: each notebook matches its jupytext twin
        entry: .venv/bin/pytest --quiet --noconftest tests/test_notebook_files.py
        language: system
        files: ^notebooks/(?!support/|results/)
        pass_filenames: false
