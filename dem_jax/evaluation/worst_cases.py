"""Keeps the few rasters with the lowest scores, for the report."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from dem_jax.windows import Window, get_full_window

_MAX_CASE_COUNT = 6
_DETAIL_SIZE = 320  # pixels
_STRIDE = 4


def find_largest_error_window(error: np.ndarray) -> Window:
    """Return the window of at most 320² pixels that has the largest sum of `error`, which is [H, W]."""
    subsampled = np.nan_to_num(error[::_STRIDE, ::_STRIDE].astype(np.float32))
    local_means = ndimage.uniform_filter(subsampled, _DETAIL_SIZE // _STRIDE, mode="constant")
    center = _STRIDE * np.array(np.unravel_index(local_means.argmax(), local_means.shape))
    row, col = np.maximum(np.minimum(center - _DETAIL_SIZE // 2, np.subtract(error.shape, _DETAIL_SIZE)), 0).tolist()
    return Window(row, col, _DETAIL_SIZE, _DETAIL_SIZE).intersect_with(get_full_window(error.shape))


class WorstCaseTracker[T]:
    def __init__(self) -> None:
        self._cases: dict[str, tuple[float, T]] = {}

    def add_case(self, name: str, score: float, create_example: Callable[[], T]) -> None:
        """Consider a raster. One that is added twice counts with its lower score, and a NaN score sorts last."""
        score = np.inf if np.isnan(score) else score
        if name not in self._cases or score < self._cases[name][0]:
            self._cases[name] = score, create_example()
            self._cases = dict(sorted(self._cases.items(), key=lambda item: item[1][0])[:_MAX_CASE_COUNT])

    def get_examples(self) -> list[T]:
        """Return the examples, with the lowest score first."""
        return [example for _, example in self._cases.values()]
