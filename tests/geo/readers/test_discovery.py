import zipfile
from pathlib import Path

from dem_jax.geo.readers.discovery import list_rasters

FILE_NAMES = ["a_dem.tif", "a_num.tif", "a_hillshade.tif", "north_slope.tif"]
EXPECTED_NAMES = ["a_dem.tif", "north_slope.tif"]


def test_list_rasters_skips_quality_layers_in_directory(tmp_path):
    for name in FILE_NAMES:
        (tmp_path / name).touch()
    assert [Path(name).name for name in list_rasters(str(tmp_path))] == EXPECTED_NAMES


def test_list_rasters_skips_quality_layers_in_archive(tmp_path):
    archive_path = tmp_path / "tiles.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name in [*FILE_NAMES, "__MACOSX/._a_dem.tif"]:
            archive.writestr(name, "")
    assert list_rasters(str(archive_path)) == [f"/vsizip/{archive_path}/{name}" for name in EXPECTED_NAMES]
