"""Handles Ctrl-C and SIGTERM, so that a run stops only where that is safe."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_SECONDS = 0.2


@contextlib.contextmanager
def capture_signals() -> Iterator[list[int]]:
    """Yield a list to which received signals are appended. A second signal goes to the previous handler."""
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.getsignal(number) for number in _SIGNALS if is_main_thread}

    def record_signal(number: int, _: object) -> None:
        received_signals.append(number)
        signal.signal(number, previous_handlers[signal.Signals(number)])

    for number in previous_handlers:
        signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Delay the signals until the block has ended."""
    received_signals: list[int] = []
    try:
        with capture_signals() as received_signals:
            yield
    finally:
        for number in received_signals:
            signal.raise_signal(number)


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    """Let either signal unwind the block, so that temporary files are removed, and then exit with 128 plus its number.

    The exception that a signal raises can be lost: Python drops it in a finaliser, and a library may swallow it or
    turn it into an error of its own. So the signal is repeated until the block ends.
    """
    received: list[int] = []
    has_ended = threading.Event()
    is_repeating = threading.Event()
    previous_hook = sys.unraisablehook

    def repeat_signal() -> None:
        while not has_ended.wait(_REPEAT_SECONDS):
            is_repeating.set()
            _thread.interrupt_main(signal.Signals(received[0]))

    def handle_signal(number: int, _: object) -> None:
        is_unwinding = is_repeating.is_set() and sys.exception()
        is_repeating.clear()
        received.append(number)
        if len(received) == 1:
            repeater.start()
        if not (is_unwinding or has_ended.is_set()):
            raise KeyboardInterrupt

    repeater = threading.Thread(target=repeat_signal, daemon=True)
    sys.unraisablehook = lambda event: None if received else previous_hook(event)
    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in _SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        has_ended.set()
        if repeater.is_alive():
            repeater.join()
        sys.unraisablehook = previous_hook
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if received:
            raise SystemExit(128 + received[0])
