"""One image of a data set: its files, and how they are opened."""

from dataclasses import dataclass
from pathlib import Path

from dem_jax.config.buildings import BuildingData
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.readers.raster import Raster
from dem_jax.tasks.buildings.inputs import open_inputs
from dem_jax.tasks.buildings.labels.reader import LabelSource
from dem_jax.tasks.buildings.scene import Scene


@dataclass(frozen=True)
class ImageExample:
    """An image, and optionally its surface model.

    Attributes:
        region: The same for all images of one piece of ground, such as the views of a DFC2019 tile.
        data: The settings of the data set.
    """

    name: str
    region: str
    image_path: Path
    dsm_path: Path | None
    data: BuildingData

    @property
    def paths(self) -> dict[str, Path]:
        paths = {"image": self.image_path, "dsm": self.dsm_path}
        return {role: path for role, path in paths.items() if path}

    @property
    def grid(self) -> Grid:
        return Raster(self.image_path).grid

    def open_rasters(self) -> tuple[Imagery, Elevation | None]:
        """Open the image and its DSM as `footprints` does."""
        inputs = open_inputs(self.image_path, self.dsm_path, self.data.source_options, dsm_nodata=self.data.dsm_nodata)
        return inputs.image, inputs.dsm

    def open_scene(self) -> Scene:
        """Return the image and the DSM on the grid that `data` selects."""
        return Scene(*self.open_rasters(), self.data)


@dataclass(frozen=True)
class Example(ImageExample):
    """An image with its labels."""

    labels: LabelSource

    @property
    def paths(self) -> dict[str, Path]:
        return {"image": self.image_path, "label": self.labels.path} | super().paths
