import json

import numpy as np
import pyogrio
import pytest
import rasterio
from helpers import write_raster

import dem_jax


@pytest.mark.parametrize(("name", "options"), [("a.tif", {}), ("a.tif", {"cog": True}), ("a.vrt", {})])
def test_raster_tags_record_provenance_without_directories(dem, tmp_path, name, options):
    like = dem_jax.upscale_file(dem, tmp_path / "like.tif")
    with rasterio.open(dem_jax.upscale_file(dem, tmp_path / name, like=like, **options)) as file:
        tags = file.tags()
    assert tags["TIFFTAG_SOFTWARE"].startswith("dem-jax 0.")
    assert tmp_path.name not in str(tags)
    assert (tags["DEM_JAX_MODEL"], tags["DEM_JAX_SOURCE"]) == ("terrain", "dem.tif")
    assert tags["DEM_JAX_MODEL_SHA256"] == dem_jax.load_model("terrain").digest
    assert json.loads(tags["DEM_JAX_SETTINGS"]) == {"stitch": "halo", "like": "like.tif"}


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
def test_vector_and_mask_tags_record_provenance(tmp_path, name):
    image = write_raster(tmp_path / "image.tif", np.full((16, 16, 3), 99, "uint8"), 1)
    dem_jax.footprints(image, tmp_path / name, mask=tmp_path / "mask.tif", min_area=20)
    with rasterio.open(tmp_path / "mask.tif") as mask:
        for tags in map(str, [pyogrio.read_info(tmp_path / name)["layer_metadata"], mask.tags()]):
            assert all(part in tags for part in ("dem-jax 0.", "image.tif", '"min_area": 20'))
