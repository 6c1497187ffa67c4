"""Imports the user's own code, which may lie in the current directory, and the optional libraries."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from dem_jax.errors import InputError


def import_module(name: str) -> ModuleType:
    """Import a module by its dotted name, with the current directory first on the path."""
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except Exception as error:  # the module's own code may raise anything
        cause = " ".join(str(error).split())
        raise InputError(f"cannot import {name}: {type(error).__name__}: {cause}") from error
    finally:
        sys.path.remove(directory)


def import_object(reference: str) -> Any:
    """Import the object `module:name`. The name may have dots."""
    module_name, _, name = reference.partition(":")
    if not (module_name and name):
        raise InputError(f"{reference} must have the form module:name")
    module = import_module(module_name)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"cannot import {reference}: {module_name} has no {name}") from None


def import_extra(name: str, extra: str) -> Any:
    """Import a library that comes with one of the package's extras."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            f"this needs {name}; install the extra `{extra}`, as in pip install '.[{extra}]' in a clone"
        ) from None
