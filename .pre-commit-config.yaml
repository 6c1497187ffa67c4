repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: uv run --extra lint ruff check, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: uv run --extra lint ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: uv run --extra lint mypy, language: system, types: [python], pass_filenames: false}
      - {id: imports, name: import contracts, entry: uv run --extra lint lint-imports, language: system, types: [python], pass_filenames: false}
