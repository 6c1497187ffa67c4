"""Runs the examples in the documentation."""

import re
import runpy
import shutil
import subprocess
import sys
import types

import pytest
import typer.main
from helpers import (
    DOC_PATHS,
    ROOT,
    SHORT_INTERVAL_SETTINGS,
    create_red_roof_model,
    generate_dem,
    read_code_blocks,
    read_raster,
    read_shell_commands,
    write_building_dataset,
    write_raster,
)

import dem_jax
from dem_jax import models
from dem_jax.cli.main import app
from dem_jax.config.parsing import CONFIG_CLASSES

PAGES = {name: path.read_text("utf-8") for name, path in DOC_PATHS.items()}
COMMANDS = typer.main.get_command(app).commands


def list_cli_commands(page):
    return [words[words.index("dem-jax") + 1 :] for words in read_shell_commands(page) if "dem-jax" in words]


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "srtm.tif", generate_dem())
    write_raster(tmp_path / "lidar/test/a.tif", generate_dem((96, 96)), 2)
    (tmp_path / "runs/mine").mkdir(parents=True)
    dem_jax.save_model(create_red_roof_model(), tmp_path / "runs/mine/model.safetensors")
    tiles = write_building_dataset(tmp_path / "tiles")
    shutil.copytree(tiles / "image", tmp_path / "landcover/test/image")
    write_raster(
        tmp_path / "landcover/test/label/a.tif", (2 + 4 * read_raster(tiles / "label/a.tif")).astype("uint8"), 0.5
    )
    for name, source in [("ortho.tif", "image"), ("surface.tif", "dsm")]:
        (tmp_path / name).symlink_to(tiles / source / "a.tif")


@pytest.mark.parametrize("page", PAGES)
def test_docs_commands_parse_and_links_resolve(page):
    for name, *arguments in list_cli_commands(page):
        COMMANDS[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = DOC_PATHS[page].parent / (target or page)
        assert path.exists()
        assert not anchor or f"#-{anchor}\n" in path.read_text("utf-8").lower().replace(" ", "-")


@pytest.mark.parametrize("page", ["upscale.md", "footprints.md", "evaluate.md"])
@pytest.mark.slow
def test_docs_commands_run(example_files, run_command, page):
    for arguments in list_cli_commands(page):
        status, _, error = run_command(*arguments)
        assert status == 0, error


@pytest.mark.slow
def test_docs_python_examples_run(example_files):
    scope = {}
    for block in read_code_blocks("python.md", "python"):
        exec(block, scope)
    assert "logits" in scope


@pytest.mark.slow
def test_docs_custom_network_example_runs(example_files, run_command, terrain_set, tmp_path, monkeypatch):
    script, loop = read_code_blocks("networks.md", "python")
    (tmp_path / "idea.py").write_text(script.replace('"steps": 1200', '"steps": 2').replace('"crop": 64', '"crop": 16'))
    shutil.copytree(terrain_set, tmp_path / "lidar", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    main.__file__ = "idea.py"
    exec((tmp_path / "idea.py").read_text() + loop, vars(main))
    assert len(main.errors) == 2
    assert all(0 < error < 50 for error in main.errors)

    main.__file__ = "dem-jax"  # as in a new process, only --import can now find the class
    (tmp_path / "a.yaml").write_text(read_code_blocks("networks.md", "yaml")[0])
    assert dem_jax.load_config("a.yaml").get_network().module.features == 16
    del sys.modules["idea"]
    for arguments in list_cli_commands("networks.md"):
        status, _, error = run_command(*arguments)
        assert status == 0, error
    assert dem_jax.load_model("runs/idea").config.model.name == "idea:Mine"


@pytest.mark.slow
def test_docs_builtin_network_example_runs(tmp_path, monkeypatch, terrain_set):
    (tmp_path / "srcnn.py").write_text(read_code_blocks("architecture.md", "python")[0])
    (tmp_path / "srcnn.yaml").write_text(read_code_blocks("architecture.md", "yaml")[0])
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    dem_jax.train(tmp_path / "srcnn.yaml", terrain_set, tmp_path / "run", steps=2, settings=SHORT_INTERVAL_SETTINGS)
    assert dem_jax.upscale(generate_dem(), model=tmp_path / "run").shape == (192, 256)


def test_docs_cover_every_config_key():
    for task in ("terrain", "buildings"):
        schema = CONFIG_CLASSES[task].model_json_schema()
        for key in [key for section in [schema, *schema["$defs"].values()] for key in section["properties"]]:
            assert re.search(rf"`(\w+\.)*{key}`", PAGES["config-keys.md"] + PAGES["configs.md"]), key


def test_reference_pages_match_code():
    generator = runpy.run_path(str(ROOT / "docs/site/write_reference.py"))
    for name in ("commands.md", "config-keys.md"):
        assert PAGES[name] == generator["PAGE_FORMATTERS"][name](), "run docs/site/write_reference.py"


def test_api_reference_lists_every_public_name():
    for name in set(dem_jax.__all__) - {"DemJaxError"}:
        assert re.search(rf"^::: dem_jax\.{name}\b", PAGES["api.md"], re.MULTILINE), name


def test_help_shows_examples_without_heavy_imports(run_command):
    for name in COMMANDS:
        assert f"Example: dem-jax {name}" in run_command(name, "--help")[1]
    program = "import sys, dem_jax.cli.main; sys.exit(bool({'jax', 'numpy', 'rasterio'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
def test_demo_writes_results_and_previews(run_command, tmp_path):
    status, printed, error = run_command("demo", "--out", tmp_path)
    assert status == 0
    assert [line for line in error.splitlines() if not line.endswith(" left")] == []  # a slow machine logs progress
    file_names = ["jacksboro_8x.tif", "terrain.png", "generated_town.gpkg", "footprints.png"]
    assert printed.split() == [str(tmp_path / name) for name in file_names]
    assert all((tmp_path / name).stat().st_size > 10_000 for name in file_names)
