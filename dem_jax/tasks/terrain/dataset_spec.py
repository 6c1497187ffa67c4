"""How the terrain task lists and caches a data set. Importing this module needs no GDAL."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dem_jax.config.terrain import TerrainConfig
from dem_jax.data.sources import DatasetSpec, SceneSource, get_cell_size
from dem_jax.tasks.terrain.preprocessing import get_grid_adapter
from dem_jax.windows import get_full_window

if TYPE_CHECKING:
    from dem_jax.tasks.terrain.dataset import Example
    from dem_jax.tasks.terrain.layout import TerrainLayout


def get_dataset_spec(config: TerrainConfig) -> DatasetSpec:
    adapter = get_grid_adapter(config)

    def create_layout(is_resumed: bool) -> "TerrainLayout":
        from dem_jax.tasks.terrain.layout import TerrainLayout

        # A resumed run keeps the pairs that it began with.
        return TerrainLayout(config.data.model_copy(update={"allow_height_mismatch": True} if is_resumed else {}))

    def create_sources(examples: Sequence["Example"]) -> list[SceneSource]:
        sources = []
        for example in examples:
            grid, read_layers = example.create_layer_reader(adapter, config.is_guided)
            is_georeferenced = example.fine.grid.is_georeferenced
            cell_size = get_cell_size(grid) if is_georeferenced else None
            files = example.list_dependencies(config.is_guided)
            area = get_full_window(grid.shape)
            sources.append(
                SceneSource(example.name, example.region, grid, area, read_layers, files, cell_size, is_georeferenced)
            )
        return sources

    cache_parameters: dict[str, Any] = {
        "task": "terrain",
        "network scale": adapter.scale,
    } | config.data.get_source_keys()
    if config.is_guided:
        cache_parameters["guide"] = True
    return DatasetSpec(cache_parameters, {"": "."}, create_layout, create_sources, config.data.allow_split_overlap)
