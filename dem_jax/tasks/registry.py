"""The interface that each task implements, and its lookup by name.

A task's modules are imported on first use: training from a cache needs no GDAL, and `eval` needs no optimizer.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dem_jax.training.spec import Task

TASK_NAMES = ("terrain", "buildings")


class TaskEvaluation(NamedTuple):
    """The functions with which `eval` and `inspect` score and draw a task.

    Attributes:
        option_names: The keywords of `dem_jax.evaluate` that `evaluate` accepts.
        matches_dataset_layout: Returns whether a directory may hold this task's data.
        evaluate: `evaluate(entries, directory, **options)` returns the rows and the worst cases.
        draw_example: Yields the captioned figures of one worst case.
        render_samples: Returns images of training samples, under the title of each row.
    """

    option_names: Collection[str]
    matches_dataset_layout: Callable[[Path], bool]
    evaluate: Callable[..., tuple[list[dict[str, Any]], Sequence[Any]]]
    draw_example: Callable[[Any, Mapping[str, Any]], Any]
    render_samples: Callable[[Any, Any], dict[str, Any]]


def get_task(name: str) -> "Task":
    """Return the data set specification, the samplers and the losses of the task `name`."""
    if name == "terrain":
        from dem_jax.tasks.terrain import task as terrain_task

        return terrain_task
    from dem_jax.tasks.buildings import task as building_task

    return building_task


def get_task_evaluation(name: str) -> TaskEvaluation:
    """Return the scoring and the plots of the task `name`."""
    if name == "terrain":
        from dem_jax.tasks.terrain import evaluation, plots
    else:
        from dem_jax.tasks.buildings import evaluation, plots  # type: ignore[no-redef]
    return TaskEvaluation(
        evaluation.OPTION_NAMES,
        evaluation.matches_dataset_layout,
        evaluation.evaluate,
        plots.draw_example,
        plots.render_samples,
    )
