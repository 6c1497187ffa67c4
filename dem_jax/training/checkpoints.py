"""Checkpoints, which Orbax writes in the background. No other module imports Orbax."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from dem_jax.errors import ModelError, OutputError, TrainingError
from dem_jax.models.adapter import Variables
from dem_jax.serialization.model_file import compute_checksum
from dem_jax.training.state import TrainState

FORMAT = 3
_DIRECTORY_NAME = "checkpoints"
_SAVED_FIELDS = ("params", "collections", "opt_state", "extra", "ema_params")


class BestWeights(NamedTuple):
    """The weights that have validated best.

    Attributes:
        score: The monitored metric, negated if higher is better. NaN if it was measured on other validation crops.
        step: None in format 1, which does not store it.
    """

    score: float
    variables: Variables
    step: int | None


def get_saved_step(stage_directory: Path) -> int:
    """Return the step of a stage's newest checkpoint, or 0."""
    paths = stage_directory.glob(f"{_DIRECTORY_NAME}/*")
    return max((int(path.name) for path in paths if path.name.isdecimal()), default=0)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _get_saved_tree(state: TrainState, best: BestWeights, version: int) -> Any:
    if version < 3:
        return ({"params": state.params, **state.collections}, state.opt_state), np.float32(best.score), best.variables
    fields = {name: getattr(state, name) for name in _SAVED_FIELDS}
    return fields | {"best_score": np.float32(best.score), "best_variables": best.variables}


def _flatten_tree(tree: Any, version: int) -> dict[str, np.ndarray]:
    """Return host copies of the leaves, in tree order. They are named by path, or before format 3 by index."""
    paths, leaves = zip(*jax.tree.leaves_with_path(tree), strict=True)
    arrays = jax.device_get([jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves])
    if version < 3:
        return {f"{index:05}": np.array(array) for index, array in enumerate(arrays)}
    # Orbax makes a directory for each slash in a name.
    names = [jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "%2F") for path in paths]
    return {name: np.array(array) for name, array in zip(names, arrays, strict=True)}


def _hash_layout(arrays: dict[str, np.ndarray], version: int) -> str:
    layout = [(str(array.dtype), array.shape) for array in arrays.values()]
    return compute_checksum({}, layout if version < 3 else dict(zip(arrays, layout, strict=True)))


def _summarize_error(error: Exception) -> str:
    return str(error).split(" [source locations")[0][:300]


class CheckpointManager:
    """Keeps the newest two checkpoints of one stage. The step is also the position in the data.

    Attributes:
        start_step: The step of the newest checkpoint when the manager was opened, or 0.
    """

    def __init__(self, checkpointer: ocp.training.Checkpointer, directory: Path, executor: ThreadPoolExecutor) -> None:
        self._checkpointer = checkpointer
        self._directory = directory
        self._executor = executor
        self._pending_save: Future[None] | None = None
        self.start_step = checkpointer.latest.step if checkpointer.latest else 0

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise OutputError(f"cannot write a checkpoint in {self._directory}: {_summarize_error(error)}") from error

    @contextlib.contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise ModelError(
                f"{self._directory / str(self.start_step)} is damaged; delete it to resume from the checkpoint before "
                f"({_summarize_error(error)})"
            ) from error

    def save_async(
        self, step: int, state: TrainState, best: BestWeights, fingerprints: Any, on_saved: Callable[[Path], object]
    ) -> None:
        """Start to write a checkpoint. Once it is complete, `on_saved` is called with its directory."""
        self.wait_until_saved()
        arrays = _flatten_tree(_get_saved_tree(state, best, FORMAT), FORMAT)
        header = {
            "format": FORMAT,
            "best_step": best.step,
            "layout": _hash_layout(arrays, FORMAT),
            "checksum": compute_checksum(arrays),
            "fingerprints": fingerprints,
        }
        with self._translate_write_errors():
            response = self._checkpointer.save_async(step, arrays, custom_metadata=header, force=True)
        assert response is not None  # only a save without `force` can be skipped

        def finish_save() -> None:
            with self._translate_write_errors():
                response.result()
            on_saved(self._directory / str(step))

        self._pending_save = self._executor.submit(finish_save)

    def wait_until_saved(self) -> None:
        """Wait for the last save, and raise its error if it failed."""
        if self._pending_save:
            self._pending_save.result()

    def check_last_save(self) -> None:
        """Raise the error of a save that has failed, without waiting for one."""
        if self._pending_save and self._pending_save.done():
            self.wait_until_saved()

    def _read_header(self) -> dict[str, Any]:
        with self._translate_read_errors():
            header: Any = self._checkpointer.metadata(self.start_step).custom_metadata
            if header["format"] > FORMAT:
                path = self._directory / str(self.start_step)
                raise ModelError(
                    f"{path}: checkpoint format {header['format']} is newer than {FORMAT}; upgrade dem-jax"
                )
        return header

    def read_fingerprints(self) -> Any:
        """Return the fingerprints of the newest checkpoint, or None if there is none or it is older than format 3."""
        return self._read_header().get("fingerprints") if self.start_step else None

    def restore_latest(self, state: TrainState, best: BestWeights) -> tuple[TrainState, BestWeights]:
        """Return the newest checkpoint, in the structure of `state` and `best`."""
        header = self._read_header()
        version = header["format"]
        tree = _get_saved_tree(state, best, version)
        expected = _flatten_tree(tree, version)
        if header.get("layout") not in (None, _hash_layout(expected, version)):
            raise TrainingError(
                f"{self._directory / str(self.start_step)} was saved with another network, optimizer or extra_state, "
                "whose state does not fit"
            )
        with self._translate_read_errors():
            saved = self._checkpointer.load(self.start_step, expected)
            arrays = {name: np.asarray(saved[name], x.dtype).reshape(x.shape) for name, x in expected.items()}
            if (version > 1 or "checksum" in header) and header["checksum"] != compute_checksum(arrays):
                raise ValueError("its content does not match its checksum")
        leaves, structure = jax.tree.flatten(tree)
        restored_leaves = [
            jax.random.wrap_key_data(jax.numpy.asarray(array), impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else array
            for leaf, array in zip(leaves, arrays.values(), strict=True)
        ]
        restored = jax.tree.unflatten(structure, restored_leaves)
        state = state.replace(step=np.int32(self.start_step))
        if version < 3:
            (variables, opt_state), _, best_variables = restored
            state = state.replace(params=variables.pop("params"), collections=variables, opt_state=opt_state)
            return state, BestWeights(np.nan, best_variables, header.get("best_step"))
        best = BestWeights(float(restored.pop("best_score")), restored.pop("best_variables"), header["best_step"])
        return state.replace(**restored), best


@contextlib.contextmanager
def open_checkpoints(stage_directory: Path) -> Iterator[CheckpointManager]:
    """Open a stage's checkpoints, and on exit wait for any save."""
    directory = stage_directory / _DIRECTORY_NAME
    checkpointer = ocp.training.Checkpointer(
        directory.resolve(),
        preservation_policy=ocp.training.preservation_policies.LatestN(2),
        cleanup_tmp_directories=True,
    )
    try:
        with ThreadPoolExecutor(1) as executor:
            yield CheckpointManager(checkpointer, directory, executor)
    finally:
        with contextlib.suppress(OSError, ValueError):  # closing raises the error of a failed save a second time
            checkpointer.close()
