"""Collects what was inferred about an input while it is read, for the tags of an output."""

import logging
from dataclasses import dataclass, field
from typing import Any

_logger = logging.getLogger("dem_jax")

_MAX_VALUES_PER_KEY = 8


@dataclass
class InferenceLog:
    """The distinct values inferred for each key. Threads may share it, and it can be pickled.

    Attributes:
        source_name: The name of the input, for warnings.
    """

    source_name: str = "the array"
    _values: dict[str, set[Any]] = field(default_factory=dict)

    def add_value(self, key: str, value: Any, warning: str | None = None) -> None:
        """Add a hashable JSON `value` under `key`, and log `warning` if it is the first value of that key."""
        new_values = {value}
        values = self._values.setdefault(key, new_values)
        if values is new_values and warning:
            _logger.warning(f"{self.source_name}: {warning}")
        if len(values) < _MAX_VALUES_PER_KEY:
            values.add(value)

    def to_dict(self, prefix: str = "") -> dict[str, Any]:
        """Return the value of each key, or a sorted list if it has several. `prefix` is prepended to each key."""
        sorted_values = {prefix + key: sorted(values) for key, values in sorted(self._values.items())}
        return {key: values[0] if len(values) == 1 else values for key, values in sorted_values.items()}
