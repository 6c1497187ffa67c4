"""Raster sources: tile directories, archives, sidecars, special characters and corrupt files."""

import gzip
import os
import pickle
import subprocess
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from helpers import NORTH, WEST, generate_dem, write_raster
from rasterio.crs import CRS
from rasterio.transform import Affine
from scipy.io import netcdf_file

from dem_jax.errors import InputError
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.raster import Raster
from dem_jax.windows import Window, get_full_window, subdivide_window

UTM = CRS.from_epsg(32632)
DEGREES = Affine(1 / 3600, 0, 10, 0, -1 / 3600, 60)


def create_transform(row, col, size=30):
    return Affine(size, 0, WEST + 30 * col, 0, -size, NORTH - 30 * row)


def read_heights(source):
    source = source if isinstance(source, Raster) else Elevation(source)
    return source.read(get_full_window(source.grid.shape))


def write_two_tiles(directory, suffix=".tif", **options):
    """Write two tiles that share a column, as SRTM's do."""
    return [
        write_raster(directory / f"west{suffix}", generate_dem()[:, :17], **options),
        write_raster(directory / f"east{suffix}", generate_dem()[:, 16:], transform=create_transform(0, 16), **options),
    ]


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file, f"data/{file.name}")
        archive.writestr("__MACOSX/data/._west.tif", "not a raster")
    return path


def write_gzip(file, directory):
    directory.mkdir(exist_ok=True)
    (directory / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    return directory / f"{file.name}.gz"


def write_with_world_file(path, transform):
    write_raster(path, generate_dem(), crs=None, transform=None)
    x, y = transform @ (0.5, 0.5)
    path.with_suffix(".tfw").write_text("\n".join(f"{n:.12f}" for n in (transform.a, 0, 0, transform.e, x, y)))
    return path


@pytest.mark.parametrize("packing", ["directory", "zip", "ZIP", "tar.gz", "zips", "gzs", "gz", "raw", "download"])
def test_tiles_and_archives_read_as_one_raster(tmp_path, packing):
    source = tmp_path / "tiles"
    tiles = write_two_tiles(source)
    files = tiles
    if packing in ("zip", "ZIP"):
        source = write_zip(tmp_path / f"a b.{packing}", tiles)
        files = [source]
    elif packing == "tar.gz":
        source = tmp_path / "a.tar.gz"
        files = [source]
        with tarfile.open(source, "w:gz") as archive:
            archive.add(tmp_path / "tiles", ".")
    elif packing == "zips":
        source = tmp_path / "zips"
        source.mkdir()
        files = [write_zip(source / f"{tile.stem}.zip", [tile]) for tile in tiles]
    elif packing == "gzs":
        source = tmp_path / "gzs"
        files = [write_gzip(tile, source) for tile in tiles]
    elif packing == "gz":
        source = write_gzip(write_raster(tmp_path / "a.tif", generate_dem()), tmp_path)
        files = [source]
    elif packing == "raw":
        write_two_tiles(tmp_path / "raw", ".bil", driver="EHdr")
        source = write_zip(tmp_path / "a.zip", (tmp_path / "raw").iterdir())
        files = [source]
    elif packing == "download":
        write_raster(source / "west_num.tif", np.ones((24, 17), "uint8"))
        write_raster(source / "preview.png", np.ones((8, 8, 3), "uint8"), driver="PNG")
        rasterio.shutil.copy(tiles[0], source / "index.vrt", driver="VRT")
    before = set(tmp_path.rglob("*"))
    for raster in (Elevation(source), pickle.loads(pickle.dumps(Elevation(source)))):
        np.testing.assert_array_equal(read_heights(raster), generate_dem())
        assert (raster.grid.transform, raster.grid.crs) == (create_transform(0, 0), UTM)
        assert {file for file in raster.list_files() if not file.name.endswith(".aux.xml")} == set(files)
    assert set(tmp_path.rglob("*")) == before


def test_srtm_archive_is_georeferenced_by_name(tmp_path):
    values = np.add.outer(np.arange(1201), np.arange(1, 1202)).astype(">i2")
    tile = tmp_path / "n45e007.hgt"
    values.tofile(tile)
    (tmp_path / "n45e007.num").write_bytes(bytes(100))
    for source in (write_gzip(tile, tmp_path), write_zip(tmp_path / "NASADEM.zip", [tile, tmp_path / "n45e007.num"])):
        assert Elevation(source).grid == Elevation(tile).grid
        np.testing.assert_array_equal(read_heights(source), values)


@pytest.mark.parametrize("nodata", [(None, None), (-1, -1), (-1, 7), (np.nan, np.nan)])
def test_mosaic_masks_gaps_and_collars(tmp_path, nodata):
    expected = generate_dem()
    collared = generate_dem()[:12, 12:]
    collared[:, :4] = np.nan if nodata[1] is None else nodata[1]
    write_raster(tmp_path / "a.tif", generate_dem()[:, :16], nodata=nodata[0])
    write_raster(tmp_path / "b.tif", collared, transform=create_transform(0, 12), nodata=nodata[1])
    expected[12:, 16:] = np.nan
    np.testing.assert_array_equal(read_heights(tmp_path), expected)


def test_mosaic_preserves_dtype_scale_and_unit(tmp_path):
    tags = {"attributes": {"scales": [0.5], "offsets": [10], "units": ["ft"]}}
    write_raster(tmp_path / "a.tif", np.full((2, 2), 3, "int16"), **tags)
    write_raster(tmp_path / "b.tif", np.full((2, 2), 3.5, "float32"), transform=create_transform(0, 2), **tags)
    assert read_heights(tmp_path)[0].tolist() == [11.5, 11.5, 11.75, 11.75]
    assert Elevation(tmp_path).meters_per_unit == 0.3048


@pytest.mark.parametrize("nodata", [None, 0])
def test_mosaic_preserves_color_bands(tmp_path, nodata):
    colour = np.full((4, 4, 3), (200, 0, 30), "uint8")
    for name, transform in [("a", create_transform(0, 0)), ("b", create_transform(4, 4))]:
        write_raster(tmp_path / f"{name}.tif", colour, transform=transform, nodata=nodata)
    mosaic = Raster(tmp_path)
    values, nodata_mask = mosaic.read_raw(get_full_window((8, 8)), (1, 2, 3))
    assert [kind.name for kind in mosaic.dataset.colorinterp] == ["red", "green", "blue"]
    np.testing.assert_array_equal(nodata_mask, np.kron(1 - np.eye(2), np.ones((4, 4))))
    assert (values[~nodata_mask] == (200, 0, 30)).all()


def test_mosaic_crosses_antimeridian(tmp_path):
    for name, west, part in [("e", 179, generate_dem()[:, :16]), ("w", -180, generate_dem()[:, 16:])]:
        write_raster(
            tmp_path / f"{name}.tif", part, crs="EPSG:4326", transform=Affine(1 / 16, 0, west, 0, -1 / 16, -16)
        )
    np.testing.assert_array_equal(read_heights(tmp_path), generate_dem())


@pytest.mark.parametrize(
    ("tile_options", "message"),
    [
        ({"crs": "EPSG:32633"}, "CRS"),
        ({"crs": "EPSG:32632+3855"}, "CRS"),
        ({"values": np.dstack([generate_dem()] * 2)}, "bands"),
        ({"attributes": {"units": ["ft"]}}, "unit"),
        ({"attributes": {"scales": [0.1]}}, "scale"),
        ({"transform": create_transform(0, 32, 10)}, "cell size"),
        ({"transform": create_transform(0, 32.5)}, "line up"),
        ({"transform": create_transform(0, 0)}, "same ground"),
        ({"transform": None, "crs": None}, "no place"),
    ],
)
def test_mosaic_rejects_incompatible_tile(tmp_path, tile_options, message):
    write_raster(tmp_path / "a.tif", generate_dem())
    write_raster(tmp_path / "b.tif", **{"values": generate_dem(), "transform": create_transform(0, 32)} | tile_options)
    with pytest.raises(InputError, match=rf"b\.tif.*{message}"):
        Raster(tmp_path)


@pytest.mark.parametrize("name", ["a.zip", "a.tif.gz", "a.tar.gz", "tiles/a.tif", "empty/notes.txt"])
def test_corrupt_or_empty_source_error_names_file(tmp_path, name):
    path = tmp_path / name
    write_two_tiles(tmp_path / "tiles")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"an error page")
    with pytest.raises(InputError, match=name.removesuffix("/notes.txt")):
        Raster(tmp_path / name.split("/")[0])


@pytest.mark.parametrize("packing", ["zip", "gz"])
def test_archive_checksum_detects_corruption(tmp_path, packing):
    tile = write_raster(tmp_path / "a.tif", generate_dem((99, 99)))
    archive = write_zip(tmp_path / "a.zip", [tile]) if packing == "zip" else write_gzip(tile, tmp_path)
    with archive.open("r+b") as file:
        file.seek(9000)
        file.write(bytes(4))
    with pytest.raises(InputError, match=f"{packing}: the archive is damaged"):
        Raster(archive)


def test_truncated_vrt_member_is_rejected(tmp_path):
    rasterio.shutil.copy(
        write_raster(tmp_path / "a.bil", generate_dem(), driver="ENVI"), tmp_path / "a.vrt", driver="VRT"
    )
    os.truncate(tmp_path / "a.bil", 2000)
    with pytest.raises(InputError, match=r"a\.bil is truncated"):
        Raster(tmp_path / "a.vrt")


def test_file_list_includes_sidecars_of_vrt_members(tmp_path):
    tile = write_with_world_file(tmp_path / "a.tif", create_transform(0, 0))
    tile.with_suffix(".prj").write_text(UTM.to_wkt())
    (tmp_path / "a.tif.aux.xml").write_text('<PAMDataset><Metadata><MDI key="a">b</MDI></Metadata></PAMDataset>')
    rasterio.shutil.copy(tile, tmp_path / "inner.vrt", driver="VRT")
    (tmp_path / "outer.vrt").write_text((tmp_path / "inner.vrt").read_text().replace("a.tif", "inner.vrt"))
    assert set(Raster(tmp_path / "outer.vrt").list_files()) == set(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["/vsizip/a.zip/data/a.tif", "/vsizip/{a.zip}/data/a.tif"])
def test_file_list_resolves_vsizip_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    archive = write_zip(tmp_path / "a.zip", [write_raster(tmp_path / "a.tif", generate_dem())])
    assert Raster(name).list_files() == [archive]


@pytest.mark.parametrize("name", ["a!b.tif", " a.tif", "<b>&.tif", "zip:a#b?.tif"])
def test_special_characters_in_source_names_are_literal(tmp_path, monkeypatch, name):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    west, east = write_two_tiles(tmp_path)
    west.rename(name)
    east.rename("east.tif")
    np.testing.assert_array_equal(read_heights(name), generate_dem()[:, :17])
    np.testing.assert_array_equal(read_heights("."), generate_dem())


def test_non_utf8_name_is_rejected(tmp_path):
    path = write_two_tiles(tmp_path)[0].rename(tmp_path / os.fsdecode(b"caf\xe9.tif"))
    for source in (path, tmp_path):
        with pytest.raises(InputError, match=r"caf.*UTF-8"):
            Raster(source)


@pytest.mark.parametrize("dialect", ["WKT1_GDAL", "WKT1_ESRI"])
def test_prj_sidecar_sets_crs(tmp_path, dialect):
    path = write_with_world_file(tmp_path / "a.tif", create_transform(0, 0))
    path.with_suffix(".prj").write_text(UTM.to_wkt(version=dialect), "utf-8-sig")
    archive = write_zip(tmp_path / "a.zip", list(tmp_path.iterdir()))
    assert [Raster(source, "EPSG:32632").grid.crs.to_epsg() for source in (path, archive)] == [32632] * 2
    assert [Raster(source).grid.crs.to_epsg() for source in (path, archive)] == [32632] * 2
    path.with_suffix(".prj").write_text("UTM, I think")
    with pytest.raises(InputError, match=r"a\.prj is not a known CRS"):
        Raster(path)
    assert Raster(path, "EPSG:32632").grid.crs == UTM


def test_src_crs_survives_pickling(tmp_path):
    for source in (*write_two_tiles(tmp_path, crs=None), tmp_path):
        assert pickle.loads(pickle.dumps(Elevation(source, crs="EPSG:32632"))).grid.crs == UTM


@pytest.mark.parametrize(
    ("options", "src_crs", "message"),
    [
        ({}, "EPSG:32633", "has its own CRS"),
        ({"crs": None}, "EPSG:99999999", "not a known CRS"),
        ({"crs": None}, "utm please", "not a known CRS"),
        ({"crs": None}, "EPSG:4326", "is in degrees"),
        ({"crs": None, "transform": None}, "EPSG:4326", "no position"),
    ],
)
def test_invalid_src_crs_is_rejected(tmp_path, capfd, options, src_crs, message):
    with pytest.raises(InputError, match=message):
        Raster(write_raster(tmp_path / "a.tif", generate_dem(), **options), src_crs)
    assert not capfd.readouterr().err


def test_degree_grid_without_crs_has_no_ground_resolution(tmp_path):
    path = write_with_world_file(tmp_path / "a.tif", DEGREES)
    for src_crs in (None, "EPSG:32632"):
        for measure in (lambda grid: grid.get_ground_resolution(), lambda grid: grid.align_to_resolution(5)):
            with pytest.raises(InputError, match=r"a\.tif.*degrees.*src_crs="):
                measure(Raster(path, src_crs).grid)
    assert Raster(path, "EPSG:4326").grid.get_ground_resolution() == pytest.approx((30.95, 15.5), rel=2e-3)
    assert Raster(path, 'LOCAL_CS["site",UNIT["metre",1]]').grid.get_ground_resolution() == pytest.approx(
        (1 / 3600,) * 2
    )


@pytest.mark.parametrize("size", [0.02, 0.5, 1])
def test_local_grid_near_origin_is_in_meters(tmp_path, size):
    path = write_with_world_file(tmp_path / "a.tif", Affine(size, 0, 0, 0, -size, 30))
    assert Raster(path).grid.get_ground_resolution() == pytest.approx((size, size))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "driver"), [("a.bil", "ENVI"), ("a.bil", "EHdr"), ("a.ers", "ERS"), ("a.asc", "AAIGrid")]
)
def test_truncated_raw_grid_is_rejected(tmp_path, name, driver, packed):
    path = write_raster(tmp_path / name, np.ones((4, 15_000), "float32"), driver=driver)
    data = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    os.truncate(data, data.stat().st_size * 2 // 3)
    with pytest.raises(InputError, match=r"a\.(zip|bil|ers|asc)"):
        Elevation(write_zip(tmp_path / "a.zip", list(tmp_path.iterdir())) if packed else path).read(
            Window(0, 14_000, 4, 9)
        )


@pytest.mark.parametrize("layout", ["BAND", "PIXEL"])
def test_truncated_pcidsk_is_rejected(tmp_path, layout):
    heights = generate_dem((300, 300))
    path = write_raster(tmp_path / "a.pix", heights, driver="PCIDSK", INTERLEAVING=layout)
    np.testing.assert_array_equal(Elevation(path).read(get_full_window(heights.shape)), heights)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=r"a\.pix"):
        Elevation(path).read(get_full_window(heights.shape))


def write_netcdf(path, lat, lon, dtype="d"):
    with netcdf_file(path, "w") as file:
        for name, values, unit in [("lat", lat, "degrees_north"), ("lon", lon, "degrees_east")]:
            file.createDimension(name, len(values))
            axis = file.createVariable(name, dtype, (name,))
            axis[:] = values
            axis.units = unit
        file.createVariable("z", "f", ("lat", "lon"))[:] = generate_dem()[::-1]
    return path


LAT = 45 + np.arange(24) / 120
LON = 170 + np.arange(32) / 120


@pytest.mark.parametrize("dtype", ["d", "f"])
def test_regular_netcdf_is_read_in_degrees(tmp_path, dtype):
    source = Elevation(write_netcdf(tmp_path / "a.nc", LAT, LON, dtype))
    np.testing.assert_array_equal(read_heights(source), generate_dem())
    assert source.grid.is_geographic
    assert source.grid.bounds[0] == pytest.approx(170 - 1 / 240)


@pytest.mark.parametrize(
    ("lat", "lon"), [(45 + (LAT - 45) ** 1.5, LON), (LAT, 170 + (LON - 170) ** 1.5), (LAT, LON + (LON > 170.05) / 60)]
)
def test_irregular_netcdf_is_rejected(tmp_path, lat, lon):
    with pytest.raises(InputError, match=r"a\.nc.*uneven coordinates"):
        Raster(write_netcdf(tmp_path / "a.nc", lat, lon))


def test_truncated_netcdf_is_rejected(tmp_path):
    os.truncate(write_netcdf(tmp_path / "a.nc", LAT, LON), 2500)
    with pytest.raises(InputError, match=r"a\.nc is truncated"):
        Raster(tmp_path / "a.nc")


@pytest.mark.parametrize("name", ["a.tif", "a.vrt"])
def test_wide_strips_are_cached_between_windows(tmp_path, monkeypatch, name):
    values = np.arange(70 * 20_000, dtype="float32").reshape(70, -1)
    rasterio.shutil.copy(write_raster(tmp_path / "a.tif", values), tmp_path / "a.vrt", driver="VRT")
    raster = Raster(tmp_path / name)
    rows_decoded = []
    from_file = Raster._read_dataset
    monkeypatch.setattr(Raster, "_read_dataset", lambda *args: rows_decoded.append(args[1].height) or from_file(*args))
    for window in subdivide_window(get_full_window(values.shape), (50, 300)):
        np.testing.assert_array_equal(
            raster.read_raw(window)[0][..., 0], values[window.to_slices(get_full_window(values.shape))]
        )
    assert sum(rows_decoded) == 2 * 70


def test_read_restores_warning_filters_and_gdal_settings(tmp_path):
    path = write_raster(tmp_path / "a.tif", generate_dem(), crs=None, transform=None)
    with warnings.catch_warnings(action="error"), rasterio.Env(GDAL_ONE_BIG_READ="YES"):
        filters = list(warnings.filters)
        np.testing.assert_array_equal(read_heights(path), generate_dem())
        assert warnings.filters == filters
        assert rasterio.env.get_gdal_config("GDAL_ONE_BIG_READ", False) == "YES"
    assert rasterio.env.get_gdal_config("CPL_VSIL_GZIP_SAVE_INFO") is None
    program = "import warnings, dem_jax.geo.readers.raster; print(warnings.filters)"
    assert "NotGeoreferenced" not in subprocess.check_output([sys.executable, "-c", program], text=True)
