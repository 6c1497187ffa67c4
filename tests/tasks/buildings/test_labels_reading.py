"""Label files are read correctly or refused, and are never inverted or emptied."""

import json
import os
import sqlite3
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from dataset_builders import BOXES, GREY_IMAGE, MASK, NOT_GEOREFERENCED, read_labels, write_polygons
from helpers import NORTH, WEST, write_raster
from rasterio import warp

from dem_jax.errors import InputError
from dem_jax.tasks.buildings.labels.edges import WALL, compute_edge_labels, is_building

BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
RED = (255, 0, 0)
BLUE = (0, 0, 255)
RING = shapely.get_coordinates(BOXES[1]).tolist()


@pytest.fixture
def label_directory(tmp_path):
    write_raster(tmp_path / "image/a.tif", GREY_IMAGE, 1)
    (tmp_path / "label").mkdir()
    return tmp_path / "label"


@pytest.mark.parametrize("colour", [WHITE, (1, 1, 1), RED, BLUE])
def test_one_colour_on_black_marks_the_buildings(label_directory, colour):
    write_raster(label_directory / "a.tif", np.array([BLACK, colour], "uint8")[MASK], 1)
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)


@pytest.mark.parametrize("settings", [{}, {"building_codes": [255]}])
@pytest.mark.parametrize("colours", [(WHITE, BLUE), (BLUE, RED)])
def test_other_colour_codings_are_rejected(label_directory, colours, settings):
    write_raster(label_directory / "a.tif", np.array(colours, "uint8")[MASK], 1)
    with pytest.raises(InputError, match=r"a\.tif is coded by colour"):
        read_labels(label_directory.parent, **settings)


def write_paletted(path, values, colours):
    with rasterio.open(write_raster(path, values, 1), "r+") as file:
        file.write_colormap(1, dict(enumerate(colours)))


@pytest.mark.parametrize("colours", [(BLACK, RED), (WHITE, BLUE)])
def test_paletted_mask_is_read_by_index(label_directory, colours):
    write_paletted(label_directory / "a.tif", MASK, colours)
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)


@pytest.mark.parametrize("colours", [(WHITE, BLACK), (BLUE, WHITE)])
def test_ambiguous_palette_requires_building_code(label_directory, colours):
    write_paletted(label_directory / "a.tif", 1 - MASK, colours)
    with pytest.raises(InputError, match="palette"):
        read_labels(label_directory.parent)
    np.testing.assert_array_equal(read_labels(label_directory.parent, building_codes=[0]), MASK)


def test_nodata_tag_does_not_mask_buildings(label_directory):
    write_raster(label_directory / "a.tif", MASK, 1, nodata=1)
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)
    write_raster(label_directory / "a.tif", MASK * 255, 1, nodata=255)
    np.testing.assert_array_equal(read_labels(label_directory.parent, building_codes=[255]), MASK)
    with pytest.raises(InputError, match=r"a\.tif has 255 as nodata"):
        read_labels(label_directory.parent)


def test_mask_with_nodata_background_is_rejected(label_directory):
    write_raster(label_directory / "a.tif", np.where(MASK, 1, np.nan).astype("float32"), 1)
    with pytest.raises(InputError, match="marks only buildings"):
        read_labels(label_directory.parent)


@pytest.mark.parametrize("suffix", [".shp", ".shx"])
def test_truncated_shapefile_is_rejected(label_directory, suffix):
    part = write_polygons(label_directory / "a.shp").with_suffix(suffix)
    os.truncate(part, part.stat().st_size - 6)
    with pytest.raises(InputError, match=r"a\.shp"):
        read_labels(label_directory.parent)


def test_corrupt_geopackage_geometry_is_rejected(label_directory):
    with closing(sqlite3.connect(write_polygons(label_directory / "a.gpkg", SPATIAL_INDEX="NO"))) as database, database:
        database.execute("UPDATE a SET geom = substr(geom, 1, 60) WHERE fid = 2")
    with pytest.raises(InputError, match=r"a\.gpkg has a feature"):
        read_labels(label_directory.parent)


@pytest.mark.parametrize(
    ("kind", "coordinates"),
    [
        ("Polygon", [[[None, NORTH], *RING]]),
        ("Polygon", [[[np.inf, NORTH], *RING]]),
        ("Polygon", RING),
        ("Polgon", [RING]),
        ("MultiPolygon", [[RING], [[[None, NORTH], *RING]]]),
    ],
)
def test_one_unreadable_feature_is_rejected(label_directory, kind, coordinates):
    content = json.loads(write_polygons(label_directory / "a.geojson").read_text())
    content["features"][1]["geometry"] = {"type": kind, "coordinates": coordinates}
    (label_directory / "a.geojson").write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"a\.geojson"):
        read_labels(label_directory.parent)


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".shp"])
def test_labels_accept_null_geometry_and_special_characters(label_directory, suffix):
    write_polygons(label_directory / f"a{suffix}", [BOXES[0], None, BOXES[1]])
    for path in list(label_directory.iterdir()):
        path.rename(path.with_stem("a!b;c"))
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)


def test_labels_use_only_polygon_layer_of_geopackage(label_directory):
    path = write_polygons(label_directory / "a.gpkg", [shapely.Point(WEST, NORTH)], "Point", layer="wells")
    pyogrio.raw.write(path, None, [np.array(["<qgis/>"], object)], ["styleQML"], layer="layer_styles")
    write_polygons(path, layer="houses")
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)
    write_polygons(path, layer="parcels")
    with pytest.raises(InputError, match="houses, parcels"):
        read_labels(label_directory.parent)


@pytest.mark.parametrize(
    ("values", "options", "settings"),
    [
        (MASK, {}, {}),
        (MASK * 255, {}, {}),
        (MASK * 255, {"nodata": 0}, {}),
        (MASK.astype("float32"), {}, {}),
        (1 - MASK, {"nbits": 1, "photometric": "MINISWHITE"}, {}),  # WHU
        (MASK * 4 + 2, {}, {"building_codes": [6]}),
        (MASK * 255, {"driver": "JPEG"}, {}),
        (np.dstack([MASK * 255] * 3), {"compress": "JPEG"}, {"building_codes": [255]}),
        (np.dstack([1 - MASK, MASK]), {}, {}),
        (np.dstack([1 - MASK, MASK]) * 255, {"driver": "PNG"}, {}),
        (np.dstack([MASK, 1 - MASK]), {"attributes": {"descriptions": ("Buildings", "other")}}, {}),
        (np.dstack([1 - MASK, 0 * MASK, MASK]), {}, {"building_codes": [2]}),
        (np.dstack([MASK * 255, 0 * MASK + 255]), {"driver": "PNG"}, {}),  # grey with alpha
    ],
)
def test_mask_encodings_give_the_same_labels(label_directory, values, options, settings):
    write_raster(label_directory / "a.tif", values, **NOT_GEOREFERENCED, **options)
    np.testing.assert_array_equal(read_labels(label_directory.parent, **settings), MASK)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (MASK * 6, {}, "building_codes"),
        (np.dstack([MASK, 1 - MASK]), {}, "one band for each class"),
        (np.dstack([1 - MASK, MASK, 0 * MASK]), {}, "one band for each class"),
        (np.dstack([MASK, MASK.T]), {}, "neither colours nor one-hot"),
        (MASK * 120, {"driver": "JPEG"}, "lossy"),
        (2 * MASK.astype("int16") - 1, {}, "marks only buildings"),
    ],
)
def test_ambiguous_masks_are_rejected(label_directory, values, options, message):
    write_raster(label_directory / "a.tif", values, **NOT_GEOREFERENCED, **options)
    with pytest.raises(InputError, match=message):
        read_labels(label_directory.parent)


@pytest.mark.parametrize(
    ("dtype", "code", "settings"),
    [
        ("uint8", 255, {}),
        ("int16", -1, {}),
        ("int32", -100, {"building_codes": [1]}),
        ("uint16", 65535, {}),
        ("uint8", 2, {"unlabelled_codes": [2]}),
    ],
)
def test_ignore_index_is_unlabelled(label_directory, dtype, code, settings):
    write_raster(label_directory / "a.tif", np.where(np.eye(40), code, MASK.astype(int)).astype(dtype), 1)
    np.testing.assert_array_equal(read_labels(label_directory.parent, **settings), np.where(np.eye(40), 255, MASK))


def test_0_255_mask_among_0_1_masks_needs_an_option(tmp_path):
    for name, values in [("a", MASK * 255), ("b", MASK)]:
        write_raster(tmp_path / f"image/{name}.tif", GREY_IMAGE, 1)
        write_raster(tmp_path / f"label/{name}.tif", values, 1)
    with pytest.raises(InputError, match=r"a\.tif holds only 0 and 255"):
        read_labels(tmp_path)
    np.testing.assert_array_equal(read_labels(tmp_path, unlabelled_codes=[255]), MASK * 255)
    np.testing.assert_array_equal(read_labels(tmp_path, building_codes=[1, 255]), MASK)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", "EPSG:4326"), ("all.gpkg", "EPSG:3857"), ("a.shp", "EPSG:32632")]
)
def test_polygons_in_any_crs_have_party_walls(label_directory, name, crs):
    boxes = [BOXES[0], shapely.affinity.translate(BOXES[0], 10)]
    shapes = [shapely.geometry.shape(warp.transform_geom("EPSG:32632", crs, box)) for box in boxes]
    write_polygons(label_directory / name, shapes, crs=crs)
    labels = read_labels(label_directory.parent)
    assert is_building(labels).sum() == is_building(labels)[10:20, 5:25].sum() == 200
    assert (labels[10:20, 15] == WALL).all()
    assert compute_edge_labels(labels)[10:20, 15].all()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_geojson_from_a_windows_editor_is_read(label_directory, encoding):
    path = write_polygons(label_directory / "a.geojson")
    content = json.loads(path.read_text())
    for geometry in (None, {"type": "Point", "coordinates": [WEST, NORTH]}):
        content["features"].append({"type": "Feature", "properties": {"nom": "école"}, "geometry": geometry})
    path.write_bytes(json.dumps(content, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)


def test_geojson_with_text_coordinates_is_rejected(label_directory):
    path = write_polygons(label_directory / "a.geojson")
    path.write_text(json.dumps(json.loads(path.read_text(), parse_float=str)))
    with pytest.raises(InputError, match="not numbers"):
        read_labels(label_directory.parent)


def test_polygons_outside_the_image_are_rejected(label_directory):
    write_polygons(label_directory / "a.geojson", [shapely.affinity.translate(BOXES[0], 900)])
    with pytest.raises(InputError, match="overlaps"):
        read_labels(label_directory.parent)


@pytest.mark.parametrize("suffix", [".geojson", ".shp"])
@pytest.mark.parametrize(
    ("field", "values", "label_filter"),
    [
        ("class_name", ["Building", "tree"], "CLASS_NAME=building"),
        ("classId", [1.0, 2.0], "classId=1"),
        ("objektart", ["building", "wald"], "objektart=building,shed"),
        ("building", ["house", None], "building=house"),
    ],
)
def test_class_field_needs_a_label_filter(label_directory, suffix, field, values, label_filter):
    write_polygons(label_directory / f"a{suffix}", fields={field: values})
    with pytest.raises(InputError, match=f"label_filter='{field}="):
        read_labels(label_directory.parent)
    expected = np.where(np.indices(MASK.shape)[1] < 20, MASK, 0)
    np.testing.assert_array_equal(read_labels(label_directory.parent, label_filter=label_filter), expected)
    np.testing.assert_array_equal(read_labels(label_directory.parent, label_filter="None"), MASK)


def test_ordinary_fields_need_no_label_filter(label_directory):
    fields = {
        "building": ["yes", "chapel"],
        "type": ["house", "garage"],
        "name": ["Building", "Town hall"],
        "id": [1, 2],
    }
    write_polygons(label_directory / "a.geojson", fields=fields)
    np.testing.assert_array_equal(read_labels(label_directory.parent), MASK)


@pytest.mark.parametrize(("label_filter", "message"), [("class=house", "selects no"), ("kind=a", "no field kind")])
def test_label_filter_that_selects_nothing_is_rejected(label_directory, label_filter, message):
    write_polygons(label_directory / "a.geojson", fields={"class": ["building", "tree"]})
    with pytest.raises(InputError, match=message):
        read_labels(label_directory.parent, label_filter=label_filter)
