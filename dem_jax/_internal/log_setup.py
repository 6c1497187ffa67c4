"""The logging of a command: this package's messages as plain lines, without the libraries' duplicates."""

import logging
import sys
import warnings
from collections.abc import Callable

from dem_jax._internal.text import escape_unprintable


def _suppress_library_logs() -> None:
    """Hide what Orbax logs about a failed checkpoint and its abandoned writes, since the error is also raised."""

    def handle_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(event)

    sys.unraisablehook = handle_unraisable
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    warnings.filterwarnings("ignore", "Dataset has no geotransform")  # a local filter is not thread-safe
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("distributed.client").disabled = True  # it duplicates the error for a lost scheduler


def configure_logging(format_message: Callable[[str], str]) -> None:
    """Configure the logging and the warning filters of the whole process. `format_message` rewrites each message."""

    class MessageFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return escape_unprintable(format_message(record.getMessage()))

    handler = logging.StreamHandler()
    handler.setFormatter(MessageFormatter())
    logger = logging.getLogger("dem_jax")
    logger.handlers = [handler]
    logger.propagate = False
    _suppress_library_logs()
