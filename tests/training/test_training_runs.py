import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import (
    ROOT,
    TINY_DSRFB,
    format_overrides,
    generate_dem,
    read_losses,
    start_cli_process,
    wait_until,
    write_raster,
)

import dem_jax
from dem_jax._internal import files
from dem_jax.data import cache
from dem_jax.errors import Interrupted, ModelError, TrainingError
from dem_jax.training.metrics_writer import read_metrics

LONG_RUN = [*TINY_DSRFB, "train.steps=60", "train.checkpoint_every=10"]


def format_train_command(data, run_directory, settings=TINY_DSRFB):
    return ["train", "dsrfb_small", "--data", data, "--workdir", run_directory, *format_overrides(settings)]


def test_train_writes_model_metrics_and_events(dsrfb_run):
    assert dem_jax.load_model(dsrfb_run).network().features == 2
    assert list(read_losses(dsrfb_run)) == [2, 4, 6, 8, 10, 12]
    assert any((dsrfb_run / "tensorboard").glob("events.*"))


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_interrupted_run_resumes_bit_identically(terrain_set, tmp_path, run_command):
    uninterrupted = dem_jax.train("dsrfb_small", terrain_set, tmp_path / "uninterrupted", settings=LONG_RUN)
    run_directory = tmp_path / "interrupted"
    log = run_directory / "metrics.jsonl"

    def interrupt_at_step_6(step, metrics):
        if step == 6:
            signal.raise_signal(signal.SIGINT)

    def signal_process_at(step, signal_number):
        process = start_cli_process(*format_train_command(terrain_set, run_directory, LONG_RUN))
        wait_until(lambda: f'"step": {step},' in log.read_text(), process)
        process.send_signal(signal_number)
        _, error = process.communicate()
        return process.returncode, error

    with pytest.raises(Interrupted, match="resume"):
        dem_jax.train("dsrfb_small", terrain_set, run_directory, settings=LONG_RUN, callbacks=[interrupt_at_step_6])
    assert signal_process_at(20, signal.SIGKILL)[0] == -signal.SIGKILL
    status, error = signal_process_at(34, signal.SIGTERM)
    assert status == 128 + signal.SIGTERM
    assert "Traceback" not in error
    assert "resume" in error.splitlines()[-1]
    assert (run_directory / "checkpoints" / error.split("step ")[-1].split(";")[0]).is_dir()
    assert run_command(*format_train_command(terrain_set, run_directory, LONG_RUN))[0] == 0
    assert dem_jax.load_model(run_directory).digest == uninterrupted.digest
    assert read_losses(run_directory)[60] == read_losses(tmp_path / "uninterrupted")[60]
    assert list(read_losses(run_directory)) == list(range(2, 61, 2))


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_two_processes_train_and_resume_like_one(terrain_set, dsrfb_run, tmp_path):
    for steps in (8, 12):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        arguments = [*format_train_command(terrain_set, tmp_path / "two"), "--steps", steps, "--join", address, 2]
        processes = [start_cli_process(*arguments, i, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}) for i in range(2)]
        try:
            for process in processes:
                _, error = process.communicate(timeout=240)
                assert process.returncode == 0, error
        finally:
            for process in processes:
                process.kill()
    assert read_losses(tmp_path / "two") == pytest.approx(read_losses(dsrfb_run), rel=1e-4)


def test_resume_rejects_changed_config(dsrfb_run, terrain_set, run_failing_command):
    before = {path: path.read_bytes() for path in dsrfb_run.glob("*.*")}
    error = run_failing_command(*format_train_command(terrain_set, dsrfb_run), "--set", "train.learning_rate=0.5")
    assert "train.learning_rate was 0.01, is 0.5" in error
    assert before == {path: path.read_bytes() for path in dsrfb_run.glob("*.*")}


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_resume_accepts_mutable_settings_and_moved_data(dsrfb_run, terrain_set, tmp_path):
    run_directory = shutil.copytree(dsrfb_run, tmp_path / "run")
    moved = shutil.copytree(terrain_set, tmp_path / "données 2")
    arguments = [*format_train_command(moved, run_directory), "--steps", "14", "--set", "train.log_every=1"][1:]
    script = [sys.executable, ROOT / "train.py", *arguments]
    result = subprocess.run(script, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr.startswith("Training: step 14/14")
    assert result.stderr.count("\n") == 1
    assert list(read_losses(run_directory))[-3:] == [12, 13, 14]


def test_resume_rejects_other_dataset(dsrfb_run, terrain_set, run_failing_command):
    assert "other data" in run_failing_command(*format_train_command(terrain_set / "val", dsrfb_run))


def test_run_directory_is_locked(terrain_set, tmp_path, run_failing_command):
    with files.lock_directory(tmp_path):
        assert "in use" in run_failing_command(*format_train_command(terrain_set, tmp_path))


def test_train_keeps_unrelated_model_file(dsrfb_run, terrain_set, tmp_path, run_failing_command):
    shutil.copy(dsrfb_run / "model.safetensors", tmp_path)
    assert "new directory" in run_failing_command(*format_train_command(terrain_set, tmp_path))


def test_persistent_nonfinite_loss_stops_training(terrain_set, tmp_path):
    with pytest.raises(TrainingError, match="not finite for 10 steps"):
        dem_jax.train("dsrfb_small", terrain_set, tmp_path, settings=[*TINY_DSRFB, "train.learning_rate=1e30"])
    dem_jax.load_model(tmp_path)  # raises if any weight is not finite
    assert sum(record.get("skipped_steps", 0) for record in read_metrics(tmp_path)) >= 10


@pytest.mark.slow
def test_train_init_loads_weights(dsrfb_run, terrain_set, tmp_path):
    settings = [*TINY_DSRFB, f"train.init={dsrfb_run}", "train.learning_rate=1e-12", "train.dtype=bfloat16"]
    tuned = dem_jax.train("dsrfb_small", terrain_set, tmp_path / "a", steps=1, settings=settings)
    kernels = [m.variables["model"]["params"]["residual"]["kernel"] for m in (tuned, dem_jax.load_model(dsrfb_run))]
    np.testing.assert_allclose(*kernels, atol=1e-6)
    assert np.abs(kernels[0]).max() > 1e-3
    with pytest.raises(ModelError, match="other layers"):
        dem_jax.train("dsrfb_small", terrain_set, tmp_path / "b", settings=[*settings, "model.features=3"])


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_prepared_cache_trains_identically_without_gdal(dsrfb_run, terrain_set, tmp_path, run_command):
    assert run_command("prepare", "dsrfb_small", "--data", terrain_set, "--out", tmp_path / "cache")[0] == 0
    program = "import sys; sys.modules['rasterio'] = None; from dem_jax.cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", program, *format_train_command(tmp_path / "cache", tmp_path / "run")], check=True
    )
    assert dem_jax.load_model(tmp_path / "run").digest == dem_jax.load_model(dsrfb_run).digest


def test_train_keeps_best_validation_weights(terrain_set, tmp_path):
    class Level(nn.Module):
        @nn.compact
        def __call__(self, x, train):  # the optimal level is 10 in training and 4 in validation
            return 0 * x + self.param("level", nn.initializers.zeros, ()) - (10 if train else 4)

    config = {
        "task": "terrain",
        "data": {"crop": 8},
        "train": {"steps": 9, "validate_every": 1, "validation_batches": 1},
    }
    model = dem_jax.train(
        config, terrain_set, tmp_path, model=Level(), loss=lambda p, t: p**2, optimizer=optax.adam(1.0)
    )
    assert model.variables["model"]["params"]["level"] == pytest.approx(4, abs=0.2)
    assert read_metrics(tmp_path)[-1]["validation_loss"] > 9


def test_train_keeps_initial_weights_without_improvement(dsrfb_run, terrain_set, tmp_path, run_command):
    train = {"init": str(dsrfb_run), "steps": 4, "learning_rate": 30, "validation_batches": 1}
    (tmp_path / "tune.yaml").write_text(json.dumps({"task": "terrain", "train": train}))  # init supplies the layers
    status, _, error = run_command(
        "train", tmp_path / "tune.yaml", "--data", terrain_set, "--workdir", tmp_path / "run"
    )
    assert status == 0
    assert "starting weights" in error.splitlines()[-1]
    before = dem_jax.load_model(dsrfb_run)
    after = dem_jax.load_model(tmp_path / "run")
    jax.tree.map(np.testing.assert_array_equal, after.variables, before.variables)
    assert (after.config.centre, after.config.data) == ("local", before.config.data)


@pytest.mark.parametrize("change", ["heights", "side-car", "statistics"])
def test_resume_detects_changed_data(dsrfb_run, terrain_set, tmp_path, run_command, change):
    run_directory = shutil.copytree(dsrfb_run, tmp_path / "run")
    data = shutil.copytree(terrain_set, tmp_path / "data")
    band = {
        "side-car": "<NoDataValue>500</NoDataValue>",
        "statistics": '<Metadata><MDI key="STATISTICS_MEAN">5</MDI></Metadata>',
    }
    if change == "heights":
        write_raster(data / "train/b.tif", generate_dem((96, 96)), 2)
    else:
        (data / "train/b.tif.aux.xml").write_text(
            f'<PAMDataset><PAMRasterBand band="1">{band[change]}</PAMRasterBand></PAMDataset>'
        )
    status, _, error = run_command(*format_train_command(data, run_directory))
    is_rejected = change != "statistics"
    assert status == int(is_rejected)
    assert ("other data" in error) == is_rejected
    assert ("train/b" in error) == is_rejected


@pytest.mark.parametrize("name", ["cache/0-0.fine.tif", "cache/cache.json", "config.json", "data.json"])
def test_corrupt_run_file_error_names_file(dsrfb_run, terrain_set, tmp_path, run_failing_command, name):
    run_directory = shutil.copytree(dsrfb_run, tmp_path / "run")
    os.truncate(run_directory / name, (run_directory / name).stat().st_size // 2)
    assert f"{run_directory / name} is damaged" in run_failing_command(
        *format_train_command(terrain_set, run_directory)
    )


def test_resume_tolerates_corrupt_log_line_and_missing_cache(dsrfb_run, terrain_set, tmp_path, run_command):
    run_directory = shutil.copytree(dsrfb_run, tmp_path / "run")
    shutil.rmtree(run_directory / "cache")
    (run_directory / "metrics.jsonl").write_bytes((run_directory / "metrics.jsonl").read_bytes() + b"\0\0\xff\n")
    assert run_command(*format_train_command(terrain_set, run_directory))[0] == 0
    assert read_metrics(run_directory) == read_metrics(dsrfb_run)


def test_prepare_rejects_concurrent_source_change(terrain_set, tmp_path, monkeypatch, run_failing_command):
    data = shutil.copytree(terrain_set, tmp_path / "data")
    write_cache = cache.write_cache
    monkeypatch.setattr(
        cache,
        "write_cache",
        lambda *args: (write_cache(*args), write_raster(data / "train/a.tif", generate_dem((96, 96)), 2)),
    )
    assert "changed while" in run_failing_command("prepare", "dsrfb_small", "--data", data, "--out", tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_prepare_removes_stale_temporary_directory(terrain_set, tmp_path):
    (tmp_path / ".cache.partial/cache.plain").mkdir(parents=True)
    dem_jax.prepare("dsrfb_small", terrain_set, tmp_path / "cache")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.slow
def test_full_disk_keeps_checkpoint(dsrfb_run, terrain_set, tmp_path, run_command):
    run_directory = shutil.copytree(dsrfb_run, tmp_path / "run")
    arguments = [*format_train_command(terrain_set, run_directory), "--steps", 16]
    process = start_cli_process(*arguments)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4000, 4000))
    _, error = process.communicate()
    assert process.returncode == 1
    assert "dem-jax: cannot write a checkpoint" in error
    assert "Traceback" not in error
    assert dem_jax.load_model(run_directory).digest == dem_jax.load_model(dsrfb_run).digest
    assert run_command(*arguments)[0] == 0
    assert max(read_losses(run_directory)) == 16


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_steps_per_call_preserves_losses(terrain_set, dsrfb_run, tmp_path):
    dem_jax.train("dsrfb_small", terrain_set, tmp_path, settings=[*TINY_DSRFB, "train.steps_per_call=5"])
    assert read_losses(tmp_path) == pytest.approx(read_losses(dsrfb_run), rel=1e-5)
