"""The Python API reuses compiled programs."""

import jax
import numpy as np
from helpers import create_red_roof_model, generate_dem, generate_red_roof_town, write_raster

import dem_jax

compilation_events = []
jax.monitoring.register_event_duration_secs_listener(
    lambda name, *_, **__: "to_mlir" in name and compilation_events.append(name)
)


def test_similar_sizes_do_not_recompile():
    dem_jax.upscale(generate_dem((41, 41)), 2)
    compilation_events.clear()
    results = [dem_jax.upscale(generate_dem(shape), 2) for shape in [(45, 45), (49, 60), (66, 38)]]
    assert not compilation_events
    assert all(np.isfinite(result).all() for result in results)
    jax.jit(lambda x: x + 1)(1)
    assert compilation_events  # confirms that the listener records compilations


def test_reloaded_model_does_not_recompile(tmp_path):
    model = tmp_path / "model.safetensors"
    dem_jax.save_model(create_red_roof_model(), model)
    image = write_raster(tmp_path / "a.tif", generate_red_roof_town().colour, 0.5)
    first = dem_jax.footprints(image, tmp_path / "a.gpkg", model=model)
    compilation_events.clear()
    assert dem_jax.footprints(image, tmp_path / "b.gpkg", model=model) == first
    assert first > 0
    assert not compilation_events
