"""Decides which codes of a set's masks are buildings, and converts codes to building fractions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dem_jax.config.buildings import DEFAULT_UNLABELLED_CODES, BuildingData
from dem_jax.errors import InputError
from dem_jax.geo.readers.raster import Raster
from dem_jax.tasks.buildings.labels import masks
from dem_jax.tasks.buildings.labels.masks import COLOUR_OFFSET, Encoding, MaskSummary
from dem_jax.windows import Window

_NAME_BUILDING_CODES = "name the buildings' values with `building_codes=`, or in a config's data.building_codes"
_NAME_UNLABELLED_CODES = "`unlabelled_codes=` (data.unlabelled_codes)"
_UINT16_IGNORE_INDEX = 65535


@dataclass(frozen=True)
class MaskCodes:
    """How one mask is read. Any code that is in neither tuple is background.

    Attributes:
        is_probability: The values are building probabilities, and both tuples are unused.
    """

    encoding: Encoding
    building_codes: tuple[float, ...] = ()
    unlabelled_codes: tuple[float, ...] = ()
    is_probability: bool = False


def _list_unlabelled_codes(summary: MaskSummary, data: BuildingData) -> tuple[float, ...]:
    """With the default setting, the ignore indices of signed and 16-bit masks are unlabelled too."""
    unlabelled_codes: set[float] = set(data.unlabelled_codes)
    if data.unlabelled_codes == DEFAULT_UNLABELLED_CODES:
        ignore_indices = {code for code in summary.counts if code < 0 or code == _UINT16_IGNORE_INDEX}
        unlabelled_codes |= ignore_indices - set(data.other_codes or ())
    return tuple(sorted(unlabelled_codes))


def _infer_building_code(summaries: Sequence[MaskSummary], data: BuildingData) -> float:
    """Return 1, or else 255, or else the one colour beside black."""
    has_explicit_unlabelled = "unlabelled_codes" in data.model_fields_set
    for summary in summaries:
        if masks.has_inverted_palette(summary.path):
            raise InputError(f"{summary.path} has a palette that does not draw 0 as background; {_NAME_BUILDING_CODES}")
    nodata_paths = {summary.nodata: summary.path for summary in summaries if summary.has_nodata}
    foreground_codes = {code for summary in summaries for code in summary.counts if code > 0}
    foreground_codes -= set(data.unlabelled_codes) - set(DEFAULT_UNLABELLED_CODES)
    if 1 in foreground_codes or 1 in nodata_paths:
        for summary in summaries:
            if 255 in summary.counts and set(summary.counts) <= {0, 255} and not has_explicit_unlabelled:
                raise InputError(
                    f"{summary.path} holds only 0 and 255, whereas other masks mark buildings with 1; if 255 is "
                    "unlabelled there, give `unlabelled_codes=[255]`, and if a building, `building_codes=[1, 255]` "
                    "(data.unlabelled_codes or data.building_codes in a config)"
                )
        return 1
    if 255 in nodata_paths and not foreground_codes:
        raise InputError(
            f"{nodata_paths[255]} has 255 as nodata, and no other value that could be a building; "
            f"{_NAME_BUILDING_CODES}"
        )
    if len(foreground_codes) == 1 and max(foreground_codes) >= COLOUR_OFFSET:
        return max(foreground_codes)
    return 255


def _check_one_hot_order(summaries: Sequence[MaskSummary]) -> None:
    """Band 1 is the background by convention. That is accepted only if it also has the more cells."""
    for summary in summaries:
        raster = Raster(summary.path)
        band_count = raster.dataset.count
        if band_count > 2 or band_count in summary.counts:
            break
    else:
        background_count, building_count = (sum(item.counts.get(code, 0) for item in summaries) for code in (0, 1))
        if building_count <= background_count:
            return
    raise InputError(
        f"{summary.path} has one band for each class, and does not say which is the buildings'; give its index, "
        "counted from 0, with `building_codes=`, or in a config's data.building_codes"
    )


def _check_codes(summary: MaskSummary, codes: MaskCodes, other_codes: Sequence[int] | None) -> None:
    remaining_codes = set(summary.counts) - {*codes.building_codes, *codes.unlabelled_codes}
    if max(remaining_codes, default=0) >= COLOUR_OFFSET:
        raise InputError(
            f"{summary.path} is coded by colour (such as #{int(max(remaining_codes)) - COLOUR_OFFSET:06x}), which does "
            "not say what is a building; convert it to one band, with 1 for a building and 0 for the rest"
        )
    unknown_codes = remaining_codes - set(other_codes) if other_codes else set()
    if unknown_codes:
        raise InputError(
            f"{summary.path} holds the value {min(unknown_codes):g}; {_NAME_BUILDING_CODES}, and any unlabelled values "
            f"with {_NAME_UNLABELLED_CODES}"
        )


def _check_has_background(summaries: Sequence[MaskSummary], resolved: Sequence[MaskCodes], data: BuildingData) -> None:
    """Raise InputError if the only labelled cells are buildings, because the background is nodata or negative."""
    excluded_paths = []
    has_buildings = False
    for summary, codes in zip(summaries, resolved, strict=True):
        if set(summary.counts) - {*codes.building_codes, *codes.unlabelled_codes}:
            return
        has_buildings |= any(code in summary.counts for code in codes.building_codes)
        has_ignore_index = bool(set(codes.unlabelled_codes) - set(data.unlabelled_codes))
        if has_ignore_index or (summary.has_nodata and not data.building_codes):
            excluded_paths.append(summary.path)
    if has_buildings and excluded_paths:
        raise InputError(
            f"{excluded_paths[0]} marks only buildings, and the rest as nodata or unlabelled; give the background the "
            "value 0"
        )


def resolve_label_codes(summaries: Sequence[MaskSummary], data: BuildingData) -> list[MaskCodes]:
    """Return how each mask of one set is read, from `data` and, where that leaves the codes out, from all the masks.

    Raises:
        InputError: The codes are ambiguous, or a mask has a code with no meaning.
    """
    building_codes: tuple[float, ...] = data.building_codes or ()
    other_codes = data.other_codes
    if not building_codes:
        other_codes = other_codes or (0,)
        building_codes = (_infer_building_code([item for item in summaries if item.encoding == "codes"], data),)
        one_hot_summaries = [summary for summary in summaries if summary.encoding == "one_hot"]
        if one_hot_summaries:
            _check_one_hot_order(one_hot_summaries)
    resolved = []
    for summary in summaries:
        if summary.encoding == "codes":
            unlabelled_codes = set(_list_unlabelled_codes(summary, data)) - set(building_codes)
            codes = MaskCodes("codes", building_codes, tuple(sorted(unlabelled_codes)))
            _check_codes(summary, codes, other_codes)
        elif summary.encoding == "one_hot":
            codes = MaskCodes("one_hot", data.building_codes or (1,), _list_unlabelled_codes(summary, data))
        else:
            is_inverted = summary.encoding == "lossy" and building_codes == (0,)
            codes = MaskCodes(summary.encoding, (0,) if is_inverted else (1,))
        resolved.append(codes)
    _check_has_background(summaries, resolved, data)
    return resolved


def resolve_prediction_codes(summaries: Sequence[MaskSummary], label_data: BuildingData) -> list[MaskCodes]:
    """Another program's rasters hold 0 and 1, 0 and 255, or probabilities. Any others have the labels' codes."""
    values = {code for summary in summaries if summary.encoding == "codes" for code in summary.counts}
    has_one_hot = any(summary.encoding == "one_hot" for summary in summaries)
    if has_one_hot or any(value < 0 or (value > 1 and value != 255) for value in values):
        return resolve_label_codes(summaries, label_data)
    is_probability = any(0 < value <= 1 for value in values)
    return [
        MaskCodes("codes", (255,), is_probability=is_probability)
        if summary.encoding == "codes"
        else MaskCodes(summary.encoding, (1,))
        for summary in summaries
    ]


def read_building_fractions(raster: Raster, codes: MaskCodes, window: Window) -> np.ndarray:
    """Return float32 [H, W], with 1 for a building, 0 for the background and NaN for an unlabelled cell."""
    values, is_nodata = masks.read_codes(raster, codes.encoding, window)
    if codes.is_probability:
        return np.where(is_nodata | (values > 1), np.nan, values).astype(np.float32)
    is_building = np.isin(values, codes.building_codes)
    is_nodata &= ~(is_building & (values == raster.dataset.nodata))
    is_nodata |= np.isin(values, codes.unlabelled_codes) & ~is_building
    return np.where(is_nodata, np.nan, is_building).astype(np.float32)
