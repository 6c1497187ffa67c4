"""DataArray inputs and DataArray or GeoDataFrame results match the file-based API."""

import sys

import numpy as np
import pytest
import rasterio
from helpers import generate_dem, read_raster, write_raster
from rasterio.transform import Affine

import dem_jax
from dem_jax.errors import InputError
from dem_jax.tasks.buildings import town

rioxarray, dask, geopandas = map(pytest.importorskip, ["rioxarray", "dask", "geopandas"])
DEGREES = {"crs": "EPSG:4326", "transform": Affine(1 / 1200, 0, 7.5, 0, -1 / 1200, 46.5)}


@pytest.fixture
def srtm(tmp_path):
    heights = (10 * generate_dem()).astype("int16")
    heights[3:6, 4:9] = -32000
    return write_raster(
        tmp_path / "srtm.tif", heights, nodata=-32000, attributes={"scales": [0.1], "units": ["ft"]}, **DEGREES
    )


@pytest.mark.parametrize(
    ("open_options", "options"),
    [({}, {}), ({"mask_and_scale": True}, {"scale": 3}), ({"chunks": 10}, {"crs": "utm", "resolution": 20})],
)
def test_upscale_data_array_matches_file(srtm, tmp_path, open_options, options):
    fine = dem_jax.upscale(rioxarray.open_rasterio(srtm, **open_options), **options)
    out = dem_jax.upscale_file(srtm, tmp_path / "out.tif", **options)
    with rasterio.open(out) as file:
        assert fine.rio.crs == file.crs
        assert fine.rio.transform().almost_equals(file.transform, 1e-9)
        assert fine.attrs["units"] == file.units[0]
        assert fine.dims == ("band", "y", "x")
        assert np.isnan(fine.rio.nodata)
    np.testing.assert_allclose(fine[0], read_raster(out), atol=1e-3)


def test_upscale_dask_array_is_lazy(srtm):
    array = rioxarray.open_rasterio(srtm, masked=True)[0].load()
    reads = []
    counting_array = array.chunk(8).data.map_blocks(lambda block: reads.append(1) or block, meta=array.data[:0, :0])
    fine, sigma = dem_jax.upscale(array.copy(data=counting_array), uncertainty=True)
    assert fine.chunks
    assert sigma.chunks
    assert not reads
    np.testing.assert_array_equal(dask.compute(fine, sigma), dem_jax.upscale(array, uncertainty=True))
    assert len(reads) <= 2 * counting_array.npartitions  # each chunk once for each layer


def test_upscale_preserves_coordinates_of_sliced_array(dem):
    array = rioxarray.open_rasterio(dem)[0, 2:22:2, 4:]
    expected = dem_jax.upscale(array, 2)
    assert expected.rio.bounds() == pytest.approx(array.rio.bounds(recalc=True))
    assert dem_jax.upscale(array.T, 2).T.equals(expected)
    assert dem_jax.upscale(array[::-1], 2).sortby("y", ascending=False).y.equals(expected.y)
    with pytest.raises(InputError, match="uneven"):
        dem_jax.upscale(array[[0, 1, 2, 5, 9]])
    with pytest.raises(InputError, match="dimensions y and x"):
        dem_jax.upscale(array.drop_vars(array.coords).rename(x="a", y="b"))


def test_footprints_geodataframe_matches_file(tmp_path):
    scene = town.generate_town()
    image, dsm = (
        write_raster(tmp_path / f"{i}.tif", x[:160, :160], town.PIXEL_SIZE_M)
        for i, x in enumerate([scene.colour, scene.surface])
    )
    assert dem_jax.footprints(image, tmp_path / "a.gpkg", dsm=dsm)
    frame = dem_jax.footprints(rioxarray.open_rasterio(image, chunks=64), dsm=rioxarray.open_rasterio(dsm))
    pytest.importorskip("geopandas.testing").assert_geodataframe_equal(frame, geopandas.read_file(tmp_path / "a.gpkg"))


def test_missing_extra_error_names_extra(dem, monkeypatch):
    monkeypatch.setitem(sys.modules, "geopandas", None)
    with pytest.raises(InputError, match="the extra `gis`"):
        dem_jax.footprints(dem)
