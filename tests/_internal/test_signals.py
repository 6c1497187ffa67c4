import signal
import subprocess
import sys

import pytest


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "swallowing_statement",
    [
        "weakref.finalize(set(), send)",
        "with contextlib.suppress(BaseException): send()",
        "with contextlib.ExitStack() as stack: stack.callback(int, 'another error'); send()",
    ],
)
def test_signal_exits_after_cleanup_when_exception_is_swallowed(signal_number, swallowing_statement):
    program = f"""
import contextlib, signal, time, weakref
from dem_jax._internal import signals
signal.signal(signal.SIGINT, signal.default_int_handler)
signals._REPEAT_SECONDS = 0.01
send = lambda: signal.raise_signal({signal_number:d})
with signals.exit_on_signal():
    try:
        {swallowing_statement}
        for _ in range(6000):
            time.sleep(0.01)
        print("not interrupted")
    finally:
        time.sleep(0.05)
        print("cleaned up")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (128 + signal_number, "cleaned up\n", "")
