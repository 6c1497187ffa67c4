"""NetCDF grids, text grids and sidecar files that GDAL would misread."""

import codecs
import zipfile

import numpy as np
import pytest
from helpers import generate_dem, write_raster
from rasterio.transform import Affine

from dem_jax.errors import InputError
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.windows import get_full_window

ASCII_GRID = "ncols 3\nnrows 2\nxllcorner 500\nyllcorner 900\ncellsize 10\nNODATA_value -9999\n11 12 13\n14 15 16\n"
XYZ = "x,y,z\n0,10,11\n10,10,12\n20,10,13\n0,0,14\n10,0,15\n20,0,16\n"
WORLD_FILE = b"2\n0\n0\n-2\n501\n899\n"
DEGREES = ({"units": "degrees_east"}, {"units": "degrees_north"})


def read_heights(path):
    dem = Elevation(path)
    return dem.read(get_full_window(dem.grid.shape))


def write_netcdf(path, names, shape=(24, 32), attributes=({}, {}), is_transposed=False):
    xarray = pytest.importorskip("xarray")
    x_name, y_name = names
    coordinates = {
        x_name: (x_name, 7.25 + 0.5 * np.arange(shape[1]), attributes[0]),
        y_name: (y_name, 45.75 - 0.5 * np.arange(shape[0]), attributes[1]),
    }
    array = xarray.DataArray(generate_dem(shape), coordinates, (y_name, x_name), "z")
    (array.T if is_transposed else array).to_netcdf(path, engine="scipy")
    return path


@pytest.mark.parametrize("names", [("x", "y"), ("easting", "northing")])
def test_netcdf_without_cf_attributes_keeps_position(tmp_path, names):
    path = write_netcdf(tmp_path / "dem.nc", names)
    assert Elevation(path).grid.transform == Affine(0.5, 0, 7, 0, -0.5, 46)
    np.testing.assert_array_equal(read_heights(path), generate_dem())


@pytest.mark.parametrize("shape", [(24, 32), (8, 8)])
@pytest.mark.parametrize(
    ("names", "attributes"), [(("x", "y"), ({}, {})), (("lon", "lat"), DEGREES), (("i", "j"), DEGREES)]
)
def test_netcdf_with_transposed_dimensions_is_rejected(tmp_path, shape, names, attributes):
    with pytest.raises(InputError, match="transpose it"):
        Elevation(write_netcdf(tmp_path / "dem.nc", names, shape, attributes, is_transposed=True))


@pytest.mark.parametrize("source", ["tiles/a.asc", "tiles", "a.zip"])
def test_integer_ascii_grid_masks_nan(tmp_path, source):
    (tmp_path / "tiles").mkdir()
    (tmp_path / "tiles/a.asc").write_text(ASCII_GRID.replace("15", "nan"))
    (tmp_path / "tiles/b.asc").write_text(ASCII_GRID.replace("500", "530"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "tiles/a.asc", "a.asc")
    np.testing.assert_array_equal(read_heights(tmp_path / source)[:, :3], [[11, 12, 13], [14, np.nan, 16]])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.asc", ASCII_GRID.upper().replace("\n", "\r\n")),
        ("a.asc", ASCII_GRID.replace(" ", "\t").replace("15", "15,0")),
        ("a.asc", "north: 20\nsouth: 0\neast: 30\nwest: 0\nrows: 2\ncols: 3\nnull: *\n11 12 13\n14 15 16\n"),
        ("a.xyz", XYZ.replace(",", ";")),
    ],
    ids=["upper case", "decimal comma", "GRASS", "semicolons"],
)
def test_text_grid_variant_is_read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    np.testing.assert_array_equal(read_heights(tmp_path / name), [[11, 12, 13], [14, 15, 16]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        *[("a.asc", ASCII_GRID.replace("15", token), f"'{token}'") for token in ("NA", "-nan", "-", '"15"', "1;5")],
        ("a.asc", ASCII_GRID + "17\n", "7 values"),
        ("a.asc", ASCII_GRID.replace("500", '"500"'), "xllcorner"),
        ("a.asc", ASCII_GRID.replace("NODATA_value", "NODATA"), "NODATA_value"),
        ("a.asc", "\ufeff" + ASCII_GRID, "byte order mark"),
        ("a.xyz", XYZ.replace(",11", ',"11"'), "quoted"),
        ("a.xyz", XYZ.replace(",15", ",15" + " " * 1100).replace("16", "NA"), "'NA'"),
    ],
    ids=lambda value: value[:12],
)
def test_text_grid_error_names_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_heights(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dem.tfw", codecs.BOM_UTF8 + WORLD_FILE, "byte order mark"),
        ("dem.TFW", WORLD_FILE.decode().encode("utf-16"), "UTF-16"),
        ("dem.wld", WORLD_FILE.replace(b"\n", b" "), "six numbers"),
        ("dem.tif.aux.xml", b"<PAMDataset><SRS>", "not valid XML"),
        ("dem.tif.msk", b"damaged", "not a valid mask"),
    ],
    ids=["BOM", "UTF-16", "one line", "metadata", "mask"],
)
def test_unread_sidecar_is_rejected(tmp_path, name, content, message):
    path = write_raster(tmp_path / "dem.tif", generate_dem(), crs=None, transform=None)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        Elevation(path)
