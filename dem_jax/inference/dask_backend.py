"""Runs a function of a window on the workers of a Dask cluster."""

import contextlib
import functools
import logging
import operator
import pickle
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from dem_jax._internal import progress
from dem_jax._internal.imports import import_extra
from dem_jax.errors import InputError, OutputError
from dem_jax.inference.streaming import WindowMapper, call_in_gdal_env
from dem_jax.windows import Window

_logger = logging.getLogger("dem_jax")

_CONNECT_TIMEOUT_SECONDS = 10
# A scheduler that does not respond within this time counts as lost.
_RESPONSE_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.2


def _unpickle_function(payload: bytes) -> Callable[[Window], Any]:
    try:
        return functools.partial(call_in_gdal_env, pickle.loads(payload))
    except (ImportError, AttributeError) as error:
        raise InputError(f"a worker cannot import the model's code: {error}") from None


def _wait_for_futures(client: Any, futures: Any) -> Iterator[Any]:
    """Yield each future as it completes. While none does, check that the scheduler responds and has workers."""
    had_workers = True
    while not futures.is_empty():
        if futures.has_ready():
            yield next(futures)
            continue
        has_workers = bool(client.nthreads(callback_timeout=_RESPONSE_TIMEOUT_SECONDS))
        if had_workers and not has_workers:
            _logger.warning(f"waiting for a worker to join {client.scheduler.address}")
        had_workers = has_workers
        time.sleep(_POLL_INTERVAL_SECONDS)


def _map_windows[T](
    client: Any, function: Callable[[Window], T], windows: Sequence[Window], title: str
) -> Generator[tuple[Window, T], None, None]:
    import cloudpickle
    import distributed

    address = client.scheduler.address
    payload = cloudpickle.dumps(function)
    has_task_failed = False
    try:
        # One task holds the model, so that it is sent once and is recomputed if its worker dies.
        # The payload is bytes, so the scheduler does not import the modules of the model.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            function_future = client.submit(_unpickle_function, payload, pure=False)
        futures = {client.submit(operator.call, function_future, window, pure=False): window for window in windows}
        with progress.show_progress(title, len(windows)) as advance:
            for future in _wait_for_futures(client, distributed.as_completed(futures, loop=client.loop)):
                has_task_failed = future.status == "error"
                yield futures.pop(future), future.result()
                advance()
    except Exception as error:
        # An OSError is a communication failure unless a task raised it.
        is_connection_error = client.status != "running" or isinstance(error, CancelledError | OSError)
        if isinstance(error, distributed.KilledWorker):
            cause = "a tile keeps killing its workers"
        elif is_connection_error and not has_task_failed:
            cause = "the scheduler was lost"
        else:
            raise
        raise OutputError(f"the cluster at {address} failed: {cause}; run the same command to go on") from error


@contextlib.contextmanager
def connect_to_scheduler(address: str) -> Iterator[WindowMapper]:
    """Connect to the scheduler at `address`, and yield a `streaming.map_windows` whose results are unordered."""
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    try:
        yield functools.partial(_map_windows, client)
    finally:
        with contextlib.suppress(OSError):  # raised if the scheduler was lost
            client.close(timeout=_CONNECT_TIMEOUT_SECONDS)
