"""Identifies the red, green and blue bands of an image, and its photometric interpretation."""

import re

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

_COLOUR_WORDS = {
    "red": {"red", "rot", "rouge", "rojo", "rosso", "rood"},
    "green": {"green", "grün", "gruen", "vert", "verde", "groen"},
    "blue": {"blue", "blau", "bleu", "azul", "blu", "blauw"},
}
# With one of these, a colour word names another band: "red edge", "coastal blue", "green I".
_OTHER_BAND_WORDS = {"edge", "re", "infra", "near", "far", "nir", "ir", "coastal", "deep", "i"}
_PANCHROMATIC = re.compile(r"\b(pan|gr[ae]y)", re.IGNORECASE)


def parse_colour_name(description: str | None) -> str | None:
    """Return "red", "green" or "blue" if the band description names that colour, and else None.

    Examples:
        >>> [parse_colour_name(name) for name in ("B4 (Red)", "RedEdge", "band_G", "coastal_blue", "B2", "BlueBand")]
        ['red', None, 'green', None, None, 'blue']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", description or "").lower()
    words = set(re.findall(r"[^\W\d_]+", re.sub(r"b\d+", " ", spaced))) - {"band", "channel", "nm"}
    colours = [colour for colour, names in _COLOUR_WORDS.items() if words & names or words == {colour[0]}]
    return colours[0] if len(colours) == 1 and not words & _OTHER_BAND_WORDS else None


def is_min_is_white(dataset: DatasetReader) -> bool:
    """Return whether the photometric interpretation is MINISWHITE, in which zero is white."""
    return bool(dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES")


def find_rgb_bands(dataset: DatasetReader) -> list[int] | None:
    """Choose the red, green and blue bands by description, else by colour interpretation, else as the first three.

    Returns:
        Three band numbers from 1, all equal for a grey or paletted image, or None if `dataset` is not an image.
    """
    described_colours = list(map(parse_colour_name, dataset.descriptions))
    # A false-colour image has no blue band, so green, which is nearest in wavelength, replaces it.
    if "red" in described_colours and "green" in described_colours:
        return [
            described_colours.index(colour) + 1
            for colour in ("red", "green", "blue" if "blue" in described_colours else "green")
        ]
    tagged_colours = [interpretation.name for interpretation in dataset.colorinterp]
    if _COLOUR_WORDS.keys() <= set(tagged_colours):
        return [tagged_colours.index(colour) + 1 for colour in _COLOUR_WORDS]
    if dataset.count >= 3:
        return [1, 2, 3]
    is_single_band = dataset.count == 1 or dataset.colorinterp[1] == ColorInterp.alpha
    # A single float band is usually a DEM that was passed as the image by mistake.
    is_image = "int" in dataset.dtypes[0] or _PANCHROMATIC.search(dataset.descriptions[0] or "")
    return [1, 1, 1] if is_single_band and is_image else None
