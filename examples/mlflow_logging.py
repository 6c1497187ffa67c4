"""Logs a run to MLflow. Usage: python mlflow_logging.py DATA WORKDIR [KEY=VALUE ...]

It needs the package `mlflow`. The store is `MLFLOW_TRACKING_URI`, or MLflow's default in the current directory.
"""

import sys
from pathlib import Path

import mlflow
from flax import traverse_util

import dem_jax


def log_metrics(step: int, metrics: dict[str, float]) -> None:
    mlflow.log_metrics(metrics, step)


if __name__ == "__main__":
    data, workdir, *settings = sys.argv[1:]
    config = dem_jax.load_config("fcnd", settings)
    mlflow.set_experiment("dem-jax")
    with mlflow.start_run(run_name=Path(workdir).name):
        mlflow.log_params(traverse_util.flatten_dict(config.model_dump(exclude={"card"}), sep="."))
        dem_jax.train(config, data, workdir, callbacks=[log_metrics])
        mlflow.log_artifact(str(Path(workdir, "model.safetensors")))
