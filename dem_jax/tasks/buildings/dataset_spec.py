"""How the buildings task lists and caches a data set. Importing this module needs no GDAL."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dem_jax.config.buildings import BuildingsConfig
from dem_jax.data.sources import DatasetSpec, Layers, SceneSource, get_cell_size
from dem_jax.tasks.buildings import distillation
from dem_jax.tasks.buildings.labels.edges import UNLABELLED
from dem_jax.windows import Window, get_full_window

if TYPE_CHECKING:
    from dem_jax.tasks.buildings.dataset import ImageExample
    from dem_jax.tasks.buildings.layout import BuildingLayout, UnlabelledLayout
    from dem_jax.tasks.buildings.scene import Scene

_RECIPE_KEYS = {"pixel_size", "building_codes", "other_codes", "unlabelled_codes", "ground"}
_RECIPE_KEYS |= {"label_filter", "dsm_nodata", "extra_bands"}  # only where they are set


def _create_sources(examples: Sequence["ImageExample"]) -> list[SceneSource]:
    from dem_jax.tasks.buildings.dataset import Example

    @functools.lru_cache(1)  # keeps only the files of the current example open
    def open_example(example: "ImageExample") -> tuple["Scene", Callable[[Window], np.ndarray] | None]:
        scene = example.open_scene()
        if not isinstance(example, Example):
            return scene, None
        return scene, example.labels.create_reader(scene.image.grid, scene.grid)

    def read_layers(example: "ImageExample", window: Window) -> Layers:
        scene, read_labels = open_example(example)
        label = read_labels(window) if read_labels else np.full(window.shape, UNLABELLED, np.uint8)
        image = np.nan_to_num(1 + 254 * scene.read_image(window).clip(0, 1)).round().astype(np.uint8)  # 0 is nodata
        layers = {"colour": image[..., :3], "label": label, "valid": image[..., 0] > 0}
        if read_labels:
            layers["valid"] &= label != UNLABELLED
        for channel, name in enumerate(example.data.extra_layer_names, 3):
            layers[name] = image[..., channel]
        if scene.dsm:
            layers["height"] = scene.read_heights(window)
        return layers

    sources = []
    for example in examples:
        scene = example.open_scene()
        files = [
            *scene.image.list_files(),
            *(scene.dsm.list_files() if scene.dsm else ()),
            *(example.labels.list_dependencies() if isinstance(example, Example) else ()),
        ]
        read = functools.partial(read_layers, example)
        area = get_full_window(scene.grid.shape)
        sources.append(
            SceneSource(example.name, example.region, scene.grid, area, read, files, get_cell_size(scene.grid))
        )
    return sources


def get_dataset_spec(config: BuildingsConfig) -> DatasetSpec:
    """Return the cache parameters of `config`, and the functions that list and read its data set."""
    if config.teacher:
        config = distillation.add_teacher_bands(config, distillation.load_teacher(config))

    def create_layout(is_resumed: bool) -> "BuildingLayout":
        from dem_jax.tasks.buildings.layout import BuildingLayout

        # A resumed run keeps the unlabelled codes that it began with, as if the config named them.
        update = {"unlabelled_codes": config.data.unlabelled_codes} if is_resumed else {}
        return BuildingLayout(config.data.model_copy(update=update))

    def create_unlabelled_layout() -> "UnlabelledLayout":
        from dem_jax.tasks.buildings.layout import UnlabelledLayout

        return UnlabelledLayout(config.data)

    labelled_names = config.labelled_set_names
    unlabelled_names = config.unlabelled_set_names
    recipe = {"task": "buildings", "sets": labelled_names} | config.data.model_dump(include=_RECIPE_KEYS)
    recipe |= config.data.get_source_keys()
    if unlabelled_names:
        recipe["unlabelled_sets"] = unlabelled_names
    sets = {f"{name}/": name for name in labelled_names + unlabelled_names}
    unlabelled_layouts = {f"{name}/": create_unlabelled_layout for name in unlabelled_names}
    return DatasetSpec(
        recipe, sets, create_layout, _create_sources, config.data.allow_split_overlap, unlabelled_layouts
    )
