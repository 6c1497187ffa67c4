"""Training with a `teacher`, which here detects red pixels."""

import json
import shutil
import sys

import jax
import numpy as np
import optax
import pytest
from helpers import create_red_roof_model, generate_red_roof_town, write_raster
from scipy import special

import dem_jax
from dem_jax.errors import ConfigError, InputError, ModelError, TrainingError
from dem_jax.tasks.buildings import distillation, losses, task

TOWN = generate_red_roof_town()
UNLABELLED_STAGE = "stages=[{name: a, trains: model, sets: {}, unlabelled_sets: {raw: 1}, validation_sets: {town: 1}}]"
MIXED_STAGE = "stages=[{name: a, trains: model, sets: {town: 1}, unlabelled_sets: {raw: 1}}]"
RED = (0.9, 0.2, 0.2)
GREEN = (0.3, 0.5, 0.3)


def save_teacher(path, *settings, **options):
    dem_jax.save_model(create_red_roof_model(*settings, **options), path)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distillation")
    write_raster(directory / "town/image/a.tif", TOWN.colour, 0.5)
    write_raster(directory / "town/label/a.tif", TOWN.buildings.astype("uint8"), 0.5)
    write_raster(directory / "raw/b.tif", TOWN.colour[::-1, ::-1], 0.5)
    save_teacher(directory / "teacher.safetensors")
    return directory


@pytest.fixture
def config(data):
    return {
        "task": "buildings",
        "model": {"name": "unet", "widths": [4]},
        "teacher": str(data / "teacher.safetensors"),
        "data": {"crop": 32, "pixel_size": 1, "warp": 0, "jitter": 0},
        "train": {"steps": 80, "batch": 4, "learning_rate": 0.05, "schedule": "constant", "validation_batches": 4},
    }


def label_pixels(teacher_model, student, colours, labels, **layers):
    """Label a batch of uniform crops. A label of None is an unlabelled crop."""
    teacher = distillation.Teacher.from_model(teacher_model, student, student.stages[0])
    layers = {
        "colour": np.float32(colours),
        "height": np.full(len(labels), np.nan, "float32"),
        "target": np.array(labels) == 1,
        "valid": np.array([label is not None for label in labels]),
    } | layers
    batch = {name: np.reshape(x, (len(labels), 1, 1, -1)).repeat(4, 1).repeat(4, 2) for name, x in layers.items()}
    batch = jax.jit(teacher.label_batch)(teacher_model.variables, batch)
    return {name: np.asarray(x)[:, 2, 2, 0] for name, x in batch.items()}


def test_label_batch_mixes_labels_with_teacher(config):
    student = dem_jax.load_config(config, ["teacher_weight=0.25"])
    colours = [RED, GREEN, RED, GREEN, (np.nan,) * 3]
    batch = label_pixels(create_red_roof_model(), student, colours, [0, 1, None, None, None])
    np.testing.assert_allclose(batch["target"][:4], [0.25, 0.75, 1, 0], atol=0.01)
    assert batch["valid"].tolist() == [True, True, True, True, False]


def test_label_batch_takes_outlines_from_edge_output(config):
    settings = ["model.outputs=2", "edge_output=true"]
    teacher = create_red_roof_model(*settings)
    teacher.variables["model"]["params"]["head"]["kernel"][..., 1] = 0
    teacher.variables["model"]["params"]["head"]["bias"][1] = special.logit(0.3)
    student = dem_jax.load_config(config, settings)
    batch = label_pixels(teacher, student, [RED, RED], [1, None], outlines=np.array([True, False]))
    np.testing.assert_allclose(batch["outlines"], [0.65, 0.3], atol=1e-5)


def test_label_batch_skips_pixels_without_required_heights(config):
    teacher = create_red_roof_model("data.drop_heights=0")
    heights = np.float32([np.nan, np.nan, 5])
    batch = label_pixels(teacher, dem_jax.load_config(config), [RED] * 3, [0, None, None], height=heights)
    assert batch["target"][0] == 0
    assert batch["valid"].tolist() == [True, False, True]


def test_teacher_reads_its_own_extra_bands(config, tmp_path):
    path = save_teacher(tmp_path / "teacher.safetensors", "data.extra_bands=[4, 6]")
    student = dem_jax.load_config(config, [f"teacher={path}", "data.extra_bands=[5, 6]"])
    teacher = distillation.Teacher.from_model(dem_jax.load_model(path), student, student.stages[0])
    assert task.get_dataset_spec(student).cache_parameters["extra_bands"] == (5, 6, 4)
    assert teacher.colour_channels == (0, 1, 2, 5, 4)


def test_entropy_dice_loss_is_minimal_at_soft_target():
    target = np.random.default_rng(0).uniform(0.1, 0.9, (1, 32, 32, 1)).astype("float32")
    compute_loss = jax.jit(losses.compute_segmentation_loss)
    values = [compute_loss(scale * special.logit(target), target, target > 0) for scale in (0.9, 1, 1.1)]
    assert np.argmin(values) == 1


def test_balanced_loss_is_cross_entropy_for_even_soft_target():
    logits = np.float32([-1, 2]).reshape(1, 1, 2, 1)
    target = np.float32([0.2, 0.8]).reshape(logits.shape)
    actual = jax.jit(losses.compute_balanced_loss)(logits, {"target": target, "valid": target > 0})
    assert actual == pytest.approx(jax.jit(optax.sigmoid_binary_cross_entropy)(logits, target).sum() / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([MIXED_STAGE, "teacher=null"], "requires a teacher"),
        ([MIXED_STAGE, "stages.0.sets={}"], "validation_sets must name a labelled set"),
        ([MIXED_STAGE, "stages.0.sets={raw: 1}"], r"must not be in sets .*\['raw'\]"),
        (["stages=[{name: a, trains: model, sets: {}}]"], "at least one set"),
        (["teacher_weight=2"], "teacher_weight"),
    ],
)
def test_config_refuses_invalid_distillation(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        dem_jax.load_config(config, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.pixel_size=0.5"], r"data\.pixel_size=1.* but this config has data\.pixel_size=0\.5"),
        (["model.outputs=2", "edge_output=true"], "predicts no edges"),
        (["teacher=terrain"], "teacher: terrain is a terrain model"),
        (["teacher=missing"], "teacher: .*no such model file"),
    ],
)
def test_train_refuses_unsuitable_teacher_before_any_work(config, data, tmp_path, settings, message):
    with pytest.raises(ModelError, match=message):
        dem_jax.train(config, data, tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_train_refuses_teacher_with_grain_datasets(config, tmp_path):
    with pytest.raises(ConfigError, match="data must be a directory"):
        dem_jax.train(config, {"train": [], "val": []}, tmp_path / "run")


def test_dataset_refuses_unlabelled_image_without_required_dsm(config, data, tmp_path):
    path = save_teacher(tmp_path / "teacher.safetensors", "data.drop_heights=0")
    with pytest.raises(InputError, match="b in the set raw has no DSM"):
        dem_jax.dataset(config, data, settings=[MIXED_STAGE, f"teacher={path}"])


def test_load_teacher_imports_no_code(config, tmp_path, monkeypatch):
    (tmp_path / "teacher_network.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    model = create_red_roof_model()
    named = model.config.model_copy(update={"model": type(model.config.model)(name="teacher_network:Network")})
    named.model._module = model.network()
    dem_jax.save_model(dem_jax.Model(named, model.variables), tmp_path / "teacher.safetensors")
    with pytest.raises(ModelError, match=r"teacher: .* is not loaded"):
        distillation.load_teacher(dem_jax.load_config(config, [f"teacher={tmp_path / 'teacher.safetensors'}"]))
    assert "teacher_network" not in sys.modules


def test_model_file_never_loads_its_teacher(config, tmp_path):
    path = save_teacher(tmp_path / "student.safetensors", "teacher=missing")
    assert distillation.load_teacher(dem_jax.load_config(config, [f"teacher={path}"])).config.teacher == "missing"
    assert dem_jax.load_config({"task": "buildings", "train": {"init": str(path)}}).teacher is None


def test_config_without_teacher_omits_the_keys():
    config = task.resolve_config(dem_jax.load_config("potsdam"))
    stored = json.dumps([config.model_dump(mode="json"), task.get_dataset_spec(config).cache_parameters])
    assert not [key for key in ("teacher", "unlabelled_sets", "validation_sets") if key in stored]


def test_inspect_lists_unlabelled_set_without_validation(config, data, tmp_path):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)
    write_raster(tmp_path / "raw/val/c.tif", TOWN.colour, 0.5, crs="EPSG:32633")
    write_raster(tmp_path / "raw/dsm/b.tif", TOWN.surface, 0.5)
    write_raster(tmp_path / "raw/label/b.tif", TOWN.buildings.astype("uint8"), 0.5)
    result = dem_jax.inspect(config, tmp_path, settings=[MIXED_STAGE])["sets"]["raw"]
    assert list(result["splits"]) == ["train"]
    assert result["splits"]["train"]["examples"][0]["files"] == {"image": "b.tif", "dsm": "dsm/b.tif"}
    assert result["skipped"] == {"label/b.tif": "label in an unlabelled set", "val/c.tif": "no labels to validate with"}


@pytest.mark.slow
def test_dataset_simulates_no_heights_on_unlabelled_imagery(config, data, tmp_path):
    for name in ("town/image/a.tif", "raw/b.tif"):
        write_raster(tmp_path / name, np.dstack([TOWN.colour, TOWN.colour[..., 0]]), 0.5, photometric="MINISBLACK")
    shutil.copytree(data / "town/label", tmp_path / "town/label")
    path = save_teacher(tmp_path / "teacher.safetensors", "data.extra_bands=[4]")
    settings = [UNLABELLED_STAGE, f"teacher={path}", "bands=[colour, height]", "data.simulate_heights=1"]
    batch = next(iter(dem_jax.dataset(config, tmp_path, settings=settings)))
    assert batch["input"].shape[-1] == 4
    assert (batch["input"][..., 3] == -1).all()
    assert batch["valid"].all()


@pytest.mark.slow
def test_student_learns_teacher_from_unlabelled_imagery(config, data, tmp_path):
    cache = dem_jax.prepare(config, data, tmp_path / "cache", settings=[UNLABELLED_STAGE])
    records = []
    callbacks = [lambda step, metrics: records.append(metrics)]
    dem_jax.train(config, cache, tmp_path / "run", settings=[UNLABELLED_STAGE], callbacks=callbacks)
    first_iou, last_iou = (record["validation_iou"] for record in records if "validation_iou" in record)
    assert first_iou < 50
    assert last_iou > 80


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_distillation_resumes_only_with_the_same_teacher(config, data, tmp_path):
    def train_student(name, steps, teacher):
        intervals = ["train.validate_every=4", "train.checkpoint_every=4"]
        settings = [MIXED_STAGE, f"teacher={teacher}", *intervals]
        return dem_jax.train(config, data, tmp_path / name, steps=steps, settings=settings)

    teacher_path = save_teacher(tmp_path / "teacher.safetensors")
    train_student("resumed", 4, teacher_path)
    moved_path = teacher_path.rename(tmp_path / "moved.safetensors")
    save_teacher(teacher_path, bias=-5)
    with pytest.raises(TrainingError, match="the teacher has changed"):
        train_student("resumed", 8, teacher_path)
    assert train_student("resumed", 8, moved_path).digest == train_student("uninterrupted", 8, moved_path).digest


@pytest.mark.slow
@pytest.mark.parametrize("train_edges", ["predicted", "labelled"])
def test_two_stage_student_trains_on_unlabelled_imagery(config, data, tmp_path, train_edges):
    teacher = save_teacher(tmp_path / "teacher.safetensors", "model.outputs=2", "edge_output=true")
    sets = {"sets": {"town": 1}, "unlabelled_sets": {"raw": 1}}
    stages = [{"name": role, "trains": role, **sets} for role in ("edge_model", "model")]
    config |= {"edge_model": config["model"], "teacher": str(teacher), "stages": stages, "train_edges": train_edges}
    losses_by_record = []
    callbacks = [lambda step, metrics: losses_by_record.append(metrics.get("loss", 0))]
    dem_jax.train(config, data, tmp_path / "run", steps=2, settings=["train.log_every=1"], callbacks=callbacks)
    assert np.count_nonzero(np.nan_to_num(losses_by_record)) == 4
