"""Read access to the cached scenes of one split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

PATCH = 64  # the cache counts the valid pixels in each square of this size


def open_layer(path: Path) -> np.ndarray:
    """Memory-map a layer. Its pages leave the process when the array is released."""
    return np.asarray(tifffile.memmap(path, mode="r"))


@dataclass(frozen=True, eq=False)
class Scenes:
    """The directory of an uncompressed cache, and the index entries of one of its splits."""

    directory: Path
    entries: Sequence[dict[str, Any]]

    def has_layer(self, name: str) -> bool:
        """Return whether any scene has the layer `name`."""
        return any(name in entry["layers"] for entry in self.entries)

    def open_layer(self, index: int, name: str) -> np.ndarray:
        """Memory-map the layer `name` of scene `index`. The layer "patches" holds the valid pixels of each patch."""
        return open_layer(self.directory / f"{self.entries[index]['stem']}.{name}.tif")
