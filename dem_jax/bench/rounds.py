"""Times rounds of many steps, and decides when a runner has had enough of them."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dem_jax.bench import load

MIN_ROUND_COUNT = 3  # the fewest that give a ratio an interval
MAX_CONSECUTIVE_CONTENDED_ROUNDS = 4
# Unless `rounds` is set, a runner stops after `MIN_ROUND_COUNT` rounds once their durations add up to the budget.
_DEFAULT_ROUND_COUNT = 5
_TIME_BUDGET_SECONDS = 10
_CPU_ROUND_SECONDS = 0.5
_ACCELERATOR_ROUND_SECONDS = 0.2
# Warm-up ends at either limit. The first calls are slower, because the allocator is still acquiring pages.
_MAX_WARM_UP_CALLS = 10
_MAX_WARM_UP_SECONDS = 3


class Round(NamedTuple):
    """The mean `seconds` of `step_count` consecutive steps, with the fields of the `CpuLoad` during them."""

    seconds: float
    step_count: int
    own_cores: float
    other_cores: float
    steal_cores: float
    is_contended: bool


def create_round(
    start: load.CpuSnapshot, end: load.CpuSnapshot, step_count: int, thread_count: int, is_cpu: bool
) -> Round:
    """Return the round of `step_count` steps that ran between two snapshots, with `thread_count` threads."""
    cpu_load = load.compute_cpu_load(start, end)
    core_count = thread_count if is_cpu else load.ACCELERATOR_HOST_CORE_COUNT
    is_contended = load.is_contended(cpu_load, core_count, load.count_spare_cores(core_count))
    return Round((end.wall - start.wall) / step_count, step_count, *cpu_load, is_contended)


@dataclass
class RoundTimer:
    """Times `run_calls(call_count)`, which dispatches that many calls of `steps_per_call` steps and blocks once."""

    run_calls: Callable[[int], object]
    steps_per_call: int
    thread_count: int
    is_cpu: bool
    _call_seconds: float = math.inf

    def warm_up(self) -> None:
        """Run single calls, the fastest of which sets the length of the next round."""
        deadline = time.perf_counter() + _MAX_WARM_UP_SECONDS
        for _ in range(_MAX_WARM_UP_CALLS):
            start_time = time.perf_counter()
            self.run_calls(1)
            self._call_seconds = min(self._call_seconds, time.perf_counter() - start_time)
            if time.perf_counter() > deadline:
                break

    def time_round(self) -> Round:
        """Run as many calls as fill a round at the last measured rate, and at least one."""
        round_seconds = _CPU_ROUND_SECONDS if self.is_cpu else _ACCELERATOR_ROUND_SECONDS
        call_count = max(1, math.ceil(round_seconds / self._call_seconds))
        start = load.take_cpu_snapshot()
        self.run_calls(call_count)
        end = load.take_cpu_snapshot()
        self._call_seconds = (end.wall - start.wall) / call_count
        return create_round(start, end, call_count * self.steps_per_call, self.thread_count, self.is_cpu)


@dataclass
class RoundLog:
    """Every round of one runner. A contended round is kept, but does not count towards `requested_count`."""

    requested_count: int | None = None
    rounds: list[Round] = field(default_factory=list)

    @property
    def uncontended_rounds(self) -> list[Round]:
        return [entry for entry in self.rounds if not entry.is_contended]

    @property
    def step_seconds(self) -> list[float]:
        """The step time of each uncontended round, or of every round if all were contended."""
        return [entry.seconds for entry in self.uncontended_rounds or self.rounds]

    @property
    def is_abandoned(self) -> bool:
        """Whether contention has lasted so long that no further round is tried."""
        last_rounds = self.rounds[-MAX_CONSECUTIVE_CONTENDED_ROUNDS:]
        return sum(entry.is_contended for entry in last_rounds) == MAX_CONSECUTIVE_CONTENDED_ROUNDS

    @property
    def is_finished(self) -> bool:
        rounds = self.uncontended_rounds
        if self.is_abandoned or len(rounds) >= (self.requested_count or _DEFAULT_ROUND_COUNT):
            return True
        total_seconds = sum(entry.seconds * entry.step_count for entry in rounds)
        return not self.requested_count and len(rounds) >= MIN_ROUND_COUNT and total_seconds >= _TIME_BUDGET_SECONDS

    def describe_contention(self) -> str:
        """Return the mean load of the rounds that made `is_abandoned` true, as a clause."""
        last_rounds = self.rounds[-MAX_CONSECUTIVE_CONTENDED_ROUNDS:]
        other_cores = statistics.mean(entry.other_cores for entry in last_rounds)
        steal_cores = statistics.mean(entry.steal_cores for entry in last_rounds)
        return (
            f"other processes used {other_cores:.2f} cores and steal time was {steal_cores:.2f} cores "
            f"in {len(last_rounds)} consecutive rounds"
        )
