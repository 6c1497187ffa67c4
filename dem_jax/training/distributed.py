"""Coordination between the processes of a run on several hosts."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.experimental import multihost_utils

from dem_jax.errors import TrainingError

CALLBACK_FAILURE = 1  # used as a signal number, to stop every process when a callback raises in the first
_POLL_INTERVAL_SECONDS = 1
_STATUS_BYTES = 1024
_RUNNING = "running"
_SUCCEEDED = "succeeded"


def join_hosts(address: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Join the other processes, before any other use of JAX. Under Slurm or Open MPI it needs no arguments."""
    loopback = address if address and address.startswith(("127.", "localhost:")) else None  # else all interfaces
    jax.config.update("jax_enable_preemption_service", False)  # its handler would swallow SIGTERM
    try:
        jax.distributed.initialize(address, count, index, coordinator_bind_address=loopback)
    except (ValueError, RuntimeError) as error:
        raise TrainingError(f"cannot join the other processes: {error}") from error


def _broadcast_text(text: str) -> str:
    """Return the first process's `text`."""
    buffer = np.frombuffer(text.encode(errors="replace")[:_STATUS_BYTES].ljust(_STATUS_BYTES), np.uint8)
    return multihost_utils.process_allgather(buffer)[0].tobytes().decode(errors="replace").rstrip()


def run_on_first_process(function: Callable[[], object]) -> None:
    """Call `function` in the first process while the others wait. If it fails, they raise `TrainingError`.

    The processes exchange a status every second, because one long collective would exceed its timeout.
    """
    if jax.process_count() == 1:
        function()
        return
    status = _RUNNING
    has_finished = threading.Event()

    def poll_status() -> str:
        while True:
            received = _broadcast_text(status)
            if received != _RUNNING:
                return received
            has_finished.wait(0 if jax.process_index() else _POLL_INTERVAL_SECONDS)

    if jax.process_index():
        final_status = poll_status()
        if final_status != _SUCCEEDED:
            raise TrainingError(final_status)
        return
    with ThreadPoolExecutor(1) as executor:
        executor.submit(poll_status)
        try:
            function()
            status = _SUCCEEDED
        except BaseException as error:
            status = f"the first process failed: {error}"
            raise
        finally:
            has_finished.set()


def get_stop_signal(received_signals: Sequence[int], is_synchronization_step: bool) -> int:
    """Return the highest signal number received by any process, or 0 if there is none.

    With several processes this runs an all-gather, so it returns 0 unless `is_synchronization_step` is true.
    """
    local_signal = max(received_signals, default=0)
    if jax.process_count() == 1:
        return local_signal
    return int(multihost_utils.process_allgather(np.int32(local_signal)).max()) if is_synchronization_step else 0
