"""The kinds of value that a config holds, and their limits, which are far above any real use."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field

from dem_jax.errors import ConfigError

OBJECT = "<object>"  # stands for a loss or an optimiser that was passed from Python
REFERENCE = re.compile(r"[\w.-]+:[\w.]+")  # module:name

MAX_CONFIG_BYTES = 100_000
_MAX_VALUE_COUNT = 10_000
_MAX_DEPTH = 20
MAX_VALIDATION_PIXELS = 2**30
MAX_PARAMETER_COUNT = 2 * 10**9

Probability = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(gt=0, le=10**9)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Count = Annotated[int, Field(gt=0, le=2**16)]
Crop = Annotated[int, Field(gt=0, le=8192)]
Factor = Annotated[float, Field(ge=1e-3, le=1e3)]
Range = tuple[Factor, Factor]


class Section(pydantic.BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    pass


def create_optional_field(default: Any = None) -> Any:
    """Return a field that is not serialized at its default, so that it leaves the digests of older models unchanged."""
    return Field(default, exclude_if=lambda value: value == default)


def create_name_validator(*names: str) -> pydantic.AfterValidator:
    def check_name(value: str) -> str:
        if value not in (*names, OBJECT) and not REFERENCE.fullmatch(value):
            raise ValueError(f"must be {', '.join(names)} or module:name, not {value!r}")
        return value

    return pydantic.AfterValidator(check_name)


def _list_members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def check_size(root: Any, origin: object, members: Callable[[Any], Iterable[Any]] = _list_members) -> None:
    """Refuse a tree that is too deep or too large. A part that YAML's aliases repeat counts each time."""
    level = [root]
    count = 0
    for _ in range(_MAX_DEPTH + 1):
        next_level: list[Any] = []
        for value in level:
            next_level += members(value)
            if count + len(next_level) > _MAX_VALUE_COUNT:
                raise ConfigError(f"{origin}: a config may hold at most {_MAX_VALUE_COUNT:,} values")
        if not next_level:
            return
        level = next_level
        count += len(next_level)
    raise create_depth_error(origin)


def create_depth_error(origin: object) -> ConfigError:
    return ConfigError(f"{origin}: a config may be nested at most {_MAX_DEPTH} deep")
