"""Trains every row of the edge U-Net paper's table at one budget, and writes the table. Run it again to resume.

SETS holds the set `potsdam`, on which narrow U-Nets train for --steps. Or it holds `whu` and `dfc2019` as they are
published. The config `edge_unet_paper` then applies, and every fifth DFC2019 tile is kept for the test.
Mask R-CNN needs --torchvision, the Python of an environment that has torchvision and this package.

Usage: python benchmarks/paper_buildings.py SETS WORKDIR [--steps N] [--set KEY=VALUE] [--torchvision PYTHON]
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import typer
from paper import Settings, create_symlink, write_tables

import dem_jax
from dem_jax.config.buildings import BuildingData
from dem_jax.errors import ModelError
from dem_jax.tasks.buildings.layout import find_examples

RGB_BANDS = "bands=[colour]"
RGB_DSM_BANDS = "bands=[colour, height]"


def split_by_tile(sets: Path, directory: Path) -> Path:
    examples = find_examples(sets / "dfc2019", BuildingData())
    test_regions = sorted({example.region for example in examples})[4::5]
    for example in examples:
        for file in example.paths.values():
            create_symlink(file, directory / "dfc2019" / ("test" if example.region in test_regions else "train"))
    create_symlink(sets / "whu", directory)
    return directory


def train_on_vgg(name: str, config: dict[str, Any], data: Path, directory: Path) -> dict[str, dem_jax.Model]:
    """Return `{name: model}`, trained from ImageNet weights. If they are unavailable, it is named "from scratch"."""
    try:
        return {name: dem_jax.train(config, data, directory)}
    except ModelError as error:
        if not str(error).startswith("encoder"):
            raise
        print(error)
        model = dem_jax.train(config | {"encoder": None}, data, Path(f"{directory} from scratch"))
        return {f"{name}, from scratch": model}


def run_mask_rcnn(python: Path, config: Any, step_count: int, data: Path, directory: Path) -> dict[str, Path]:
    """Run `mask_rcnn.py` unless it has already finished, and return `{row name: directory of predictions}`."""
    name_path = directory / "name.json"
    if not name_path.exists():
        options = {
            "steps": step_count,
            "batch": config.train.batch,
            "crop": config.data.crop,
            "seed": config.train.seed,
        }
        command = [python, Path(__file__).with_name("mask_rcnn.py"), data, directory]
        subprocess.run([*map(str, command), *(f"--{key}={value}" for key, value in options.items())], check=True)
    return {json.loads(name_path.read_bytes()): directory / "predictions"}


def main(
    sets: Path, workdir: Path, steps: int | None = None, settings: Settings = None, torchvision: Path | None = None
) -> None:
    set_name = "dfc2019" if (sets / "dfc2019").is_dir() else "potsdam"
    if not (sets / set_name / "test").is_dir():
        sets = split_by_tile(sets, workdir / "data")
    data = sets / set_name
    base: Any = dem_jax.load_config("edge_unet_paper" if set_name == "dfc2019" else "potsdam", settings or ())
    step_count = steps or base.get_stage_settings(base.stages[-1]).steps
    validation_interval = min(step_count, base.train.validate_every)
    models: dict[str, dem_jax.Model] = {}

    # HED and MA-FCN keep their own configs, with the data and the training budget of `base`.
    budget = base.train.model_dump(include={"batch", "seed", "validation_batches", "workers", "dtype"})
    budget |= {"steps": step_count, "validate_every": validation_interval}
    for title, config_name, bands in [
        ("MA-FCN, RGB", "ma_fcn", RGB_BANDS),
        ("MA-FCN, RGB-DSM", "ma_fcn", RGB_DSM_BANDS),
        ("HED", "hed", RGB_BANDS),
    ]:
        config = dem_jax.load_config(config_name, [bands]).model_dump(mode="json")
        config |= {"data": base.data.model_dump(mode="json"), "train": config["train"] | budget}
        models |= train_on_vgg(title, config, data, workdir / title)

    budget_overrides = [f"train.steps={step_count}", f"train.validate_every={validation_interval}"]
    single_stage_overrides = [*budget_overrides, "edge_model=null", "stages=[{name: footprints, trains: model}]"]
    for title, bands in ("U-Net, RGB", RGB_BANDS), ("U-Net, RGB-DSM", RGB_DSM_BANDS):
        models[title] = dem_jax.train(base, data, workdir / title, settings=[*single_stage_overrides, bands])

    labelled_directory = workdir / "U-Net, RGB-DSM-Edge"
    predicted_directory = Path(f"{labelled_directory}, trained on predicted edges")
    for directory, edges in (labelled_directory, "labelled"), (predicted_directory, "predicted"):
        if directory == predicted_directory:
            # Reuse the earlier stages, so that the two runs differ only in the last.
            for stage in base.stages[:-1]:
                shutil.copytree(labelled_directory / stage.name, directory / stage.name, dirs_exist_ok=True)
        overrides = [*budget_overrides, f"train_edges={edges}"]
        models[directory.name] = dem_jax.train(base, sets, directory, steps=steps, settings=overrides)

    predictions = run_mask_rcnn(torchvision, base, step_count, data, workdir / "Mask R-CNN") if torchvision else {}
    models = {"U-Net, RGB": models["U-Net, RGB"]} | models  # the first row is the baseline
    result = dem_jax.evaluate(models, data / "test", predictions=predictions, report=workdir / "report.html")
    write_tables(result, workdir)


if __name__ == "__main__":
    typer.run(main)
