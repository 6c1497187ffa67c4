"""`dem-jax demo`: runs both shipped models on bundled and generated data."""

from pathlib import Path

from matplotlib import cbook
from matplotlib.figure import Figure
from rasterio.crs import CRS
from rasterio.transform import Affine

from dem_jax._internal.atomic_write import OutputTransaction, open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax.errors import OutputError
from dem_jax.evaluation import plots
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.geo.writers.geotiff import save_array
from dem_jax.geo.writers.geotiff_profile import RASTER_SIDECAR_PATTERNS, check_raster_path
from dem_jax.geo.writers.vector import PolygonWriter, reserve_polygon_file
from dem_jax.serialization.model_file import load_model
from dem_jax.tasks.buildings import town
from dem_jax.tasks.buildings.footprints import predict_buildings
from dem_jax.tasks.terrain.upscale_file import upscale_file
from dem_jax.windows import Window

_PLOT_WINDOW = Window(150, 110, 44, 44)  # the coarse cells that are plotted
_TOWN_CRS = CRS.from_epsg(32628)  # The generated town lies in the Atlantic, so it overlaps no real buildings.


def _reserve_raster(transaction: OutputTransaction, path: Path) -> Path:
    check_raster_path(path, transaction.inputs)
    return transaction.reserve_file(path, sidecars=RASTER_SIDECAR_PATTERNS)


def _run_terrain_demo(source: Path, result: Path) -> Figure:
    with cbook.get_sample_data("jacksboro_fault_dem.npz") as sample:  # type: ignore[union-attr]
        heights, size, west, north = (sample[key] for key in ("elevation", "dx", "xmin", "ymin"))  # type: ignore[index]
    transform = Affine(float(size), 0, float(west), 0, -float(size), float(north))
    save_array(source, heights, Grid(heights.shape, transform, CRS.from_epsg(4326)))
    upscale_file(source, result)

    coarse = Elevation(source)
    fine = Elevation(result)
    window = _PLOT_WINDOW.scale_by(8)
    cubic = Regridder(coarse.grid, fine.grid).resample_window(coarse.read, window)
    hillshades = {
        "input, 3 arc seconds": plots.compute_hillshade(coarse.read(_PLOT_WINDOW), coarse.grid.get_ground_resolution()),
        "cubic, 8×": plots.compute_hillshade(cubic, fine.grid.get_ground_resolution()),
        "dem-jax, 8×": plots.compute_hillshade(fine.read(window), fine.grid.get_ground_resolution()),
    }
    return plots.draw_hillshades(hillshades)


def _run_buildings_demo(image: Path, dsm: Path, write_polygons: PolygonWriter) -> Figure:
    scene = town.generate_town()
    grid = Grid(scene.surface.shape, Affine(town.PIXEL_SIZE_M, 0, 500_000, 0, -town.PIXEL_SIZE_M, 0), _TOWN_CRS)
    save_array(image, scene.colour, grid)
    save_array(dsm, scene.surface, grid)
    buildings = predict_buildings(Imagery(image), Elevation(dsm), load_model("buildings"))
    write_polygons([buildings], dict)
    layers = {"a generated scene, not a real place": None, "dem-jax footprints": buildings.polygons}
    return plots.draw_overlays(scene.colour, grid, layers)


def run_demo(out: StrPath = "demo") -> list[Path]:
    """Upscale matplotlib's sample DEM, and outline a generated town. Returns the paths of the results and figures."""
    output_directory = expand_path(out)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot write {output_directory}: {error.strerror}") from error
    results = [
        output_directory / name for name in ("jacksboro_8x.tif", "terrain.png", "generated_town.gpkg", "footprints.png")
    ]
    sources = [output_directory / name for name in ("jacksboro.tif", "generated_town.tif", "generated_town_dsm.tif")]
    fine_path, terrain_path, polygons_path, town_path = results
    with open_output_transaction(overwrite=True) as transaction:
        fine, coarse, image, dsm = (_reserve_raster(transaction, path) for path in (fine_path, *sources))
        terrain_figure_path = transaction.reserve_file(terrain_path)
        town_figure_path = transaction.reserve_file(town_path)
        write_polygons = reserve_polygon_file(transaction, polygons_path, _TOWN_CRS)
        _run_terrain_demo(coarse, fine).savefig(terrain_figure_path, dpi=90)
        _run_buildings_demo(image, dsm, write_polygons).savefig(town_figure_path, dpi=90)
    return results
