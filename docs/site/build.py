"""Builds the documentation site in `build/site`, and fails on any warning. It needs the extra `docs`.

Usage: python docs/site/build.py

The pages link to files outside `docs/`, so those are staged in the layout of the repository.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIRECTORY = ROOT / "build"
_STAGED_FILES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE")
_STAGED_DIRECTORIES = ("docs", "configs", "examples")


def stage_pages(directory: Path) -> None:
    """Replace `directory` with a copy of the pages and the files that they link to."""
    shutil.rmtree(directory, ignore_errors=True)
    for name in _STAGED_DIRECTORIES:
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("site", "__pycache__"))
    for name in _STAGED_FILES:
        shutil.copy(ROOT / name, directory)


if __name__ == "__main__":
    stage_pages(BUILD_DIRECTORY / "pages")
    shutil.copy(Path(__file__).with_name("zensical.toml"), BUILD_DIRECTORY)
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    sys.exit(subprocess.run(command, cwd=BUILD_DIRECTORY).returncode)
