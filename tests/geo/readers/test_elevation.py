"""Band selection, height units and nodata sentinels of DEM files."""

import pickle

import numpy as np
import pytest
from helpers import generate_dem, read_raster, write_raster

import dem_jax
from dem_jax.errors import InputError
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.windows import get_full_window

ROWS, COLS = np.indices((24, 32))
RADIUS = np.hypot(ROWS - 11.5, COLS - 15.5)


def read_all(source):
    return source.read(get_full_window(source.grid.shape))


@pytest.mark.parametrize(
    "descriptions", [("Uncertainty", "Elevation"), ("height_error", "height"), ("count", "DEM (m)")]
)
def test_elevation_selects_band_by_description(tmp_path, descriptions):
    tags = {"descriptions": descriptions, "scales": [3, 2], "units": ["sigma", "ft"]}
    source = Elevation(
        write_raster(tmp_path / "a.tif", np.dstack([generate_dem(seed=1), generate_dem()]), attributes=tags)
    )
    np.testing.assert_array_equal(read_all(source), 2 * generate_dem())
    assert source.meters_per_unit == 0.3048


def test_elevation_requires_band_when_ambiguous(tmp_path):
    path = write_raster(
        tmp_path / "a.tif",
        np.dstack([generate_dem(seed=1), generate_dem()]),
        attributes={"descriptions": ["DSM", "DTM"]},
    )
    for band in (None, 0, 3):
        with pytest.raises(InputError, match=r"a\.tif.*1 \(DSM\), 2 \(DTM\)"):
            Elevation(path, band)
    np.testing.assert_array_equal(read_all(pickle.loads(pickle.dumps(Elevation(path, 2)))), generate_dem())
    np.testing.assert_array_equal(
        read_raster(dem_jax.upscale_file(path, tmp_path / "b.tif", band=2)), dem_jax.upscale(generate_dem())
    )


@pytest.mark.parametrize(
    ("unit", "metres"),
    [("km", 1000), ("dm", 0.1), ("fathom", 1.8288), ("m a.s.l.", 1), ("Foot_US", 1200 / 3937), ("unknown", 1)],
)
def test_elevation_parses_unit_names(tmp_path, unit, metres):
    assert (
        Elevation(write_raster(tmp_path / "a.tif", generate_dem(), attributes={"units": [unit]})).meters_per_unit
        == metres
    )


@pytest.mark.parametrize("unit", ["cubit", "m/s", "m2"])
def test_elevation_rejects_unknown_unit(tmp_path, unit):
    with pytest.raises(InputError, match=rf"a\.tif.*{unit}"):
        Elevation(write_raster(tmp_path / "a.tif", generate_dem(), attributes={"units": [unit]}))


@pytest.mark.parametrize(
    ("crs", "metres"), [("EPSG:2263", 1200 / 3937), ("EPSG:2263+5703", 1), ("EPSG:26918+8228", 0.3048)]
)
def test_elevation_infers_unit_from_crs(tmp_path, crs, metres):
    assert Elevation(write_raster(tmp_path / "a.tif", generate_dem(), crs=crs)).meters_per_unit == pytest.approx(
        metres, rel=1e-9
    )


@pytest.mark.parametrize(
    ("level", "unit", "code", "is_kept"),
    [
        (-9900, "m", -9999, True),
        (32_700, "cm", 32767, True),
        (65_000, "mm", 65535, True),
        (-9000, "mm", -9999, True),
        (500, "m", -9999, False),
        (500, "m", 32767, False),
        (-9900, "m", -32767, False),
    ],
)
def test_elevation_keeps_plausible_sentinel_beside_nodata_tag(tmp_path, level, unit, code, is_kept):
    values = np.where(RADIUS < 4, code, generate_dem() - 500 + level)
    source = Elevation(write_raster(tmp_path / "a.tif", values, nodata=-32768, attributes={"units": [unit]}))
    np.testing.assert_array_equal(read_all(source), np.where(is_kept | (RADIUS >= 4), values, np.nan))
