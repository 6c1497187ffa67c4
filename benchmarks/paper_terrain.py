"""Trains every row of the DSRFB paper's table at one budget, and writes the table. Run it again to resume.

DATA is a set with train/ and test/, on which small networks train for --steps. FCN needs splits with fine/ and image/.
Or it is the archive of Argudo et al., unpacked. The paper's sizes, schedule and test regions then apply.
A part of train/ selects the weights, because val/ may have another cell size, to which FCN's guide does not transfer.

Usage: python benchmarks/paper_terrain.py DATA WORKDIR [--steps N] [--set KEY=VALUE]
"""

from pathlib import Path

import typer
from paper import Settings, create_symlink, write_tables

import dem_jax

TEST_REGIONS = ("bassiero", "forcanada", "durrenstein", "montemagro")


def split_by_region(data: Path, output_directory: Path) -> Path:
    for fine in data.rglob("*_2m.dem"):
        region = fine.name.removesuffix("_2m.dem")
        for suffix in ("_2m.dem", "_15m.dem", "_ortho1m.jpg"):
            create_symlink(
                fine.with_name(region + suffix), output_directory / ("test" if region in TEST_REGIONS else "train")
            )
    return output_directory


def main(data: Path, workdir: Path, steps: int | None = None, settings: Settings = None) -> None:
    is_paper_archive = any(data.rglob("*_2m.dem"))
    data = split_by_region(data, workdir / "data") if is_paper_archive and not (data / "train").is_dir() else data
    base_config = dem_jax.load_config("dsrfb_paper" if is_paper_archive else "dsrfb_small", settings or ())
    width = 64 if is_paper_archive else dem_jax.load_config("fcnd").model.settings["features"]
    names = ["fcnd", "fcn"] if is_paper_archive or (data / "train/image").is_dir() else ["fcnd"]
    rows = {name.upper(): [f"model={{name: {name}, features: {width}}}", "card={}"] for name in names}
    rows["DSRFB"] = []
    models = {
        name: dem_jax.train(base_config, data / "train", workdir / name, steps=steps, settings=overrides)
        for name, overrides in rows.items()
    }
    write_tables(dem_jax.evaluate(models, data / "test", report=workdir / "report.html"), workdir)


if __name__ == "__main__":
    typer.run(main)
