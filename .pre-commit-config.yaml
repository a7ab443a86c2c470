# The generated files, and the checks of .ci/run that take seconds. They use .venv's tools, so the versions are CI's.
repos:
  - repo: local
    hooks:
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: settings
        name: the settings' reference and keywords
        entry: .venv/bin/python -m truetune.config.manual
        language: system
        files: ^src/truetune/(config|objectives)/
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^src/
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^src/
        pass_filenames: false
