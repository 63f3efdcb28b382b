"""Accounts for device time, so that neither long work nor one caller takes more than its share."""

from collections import Counter
from collections.abc import Collection

from omnibus_services.runtime.workload import Workload

# Long work owes short work as much device time as it takes, and yields until that is paid. A stream owes only
# this share, so that it keeps playing. The debt stops at this many seconds, or at three calls.
STREAM_DEBT_SHARE, MAX_DEBT_SECONDS = 0.25, 3.0
# While a caller is over its share, each of its jobs but the first makes them all due this much later.
DELAY_PER_JOB_SECONDS = 0.25
_HALF_LIFE_SECONDS = 2.0  # A call counts half as much after this much further device time.


class DeviceShare:
    def __init__(self) -> None:
        self._owed_to_short = 0.0
        self._recent_seconds: dict[str, float] = {}  # The keys are callers.
        self._total_seconds = 0.0

    def record_call(self, batch: Collection[Workload], seconds: float, is_stream: bool) -> None:
        decay = 0.5 ** (seconds / _HALF_LIFE_SECONDS)
        self._total_seconds = decay * self._total_seconds + seconds
        self._recent_seconds = recent = {name: decay * used for name, used in self._recent_seconds.items()}
        for workload in batch:
            recent[workload.caller] = recent.get(workload.caller, 0) + seconds / len(batch)
        if not all(workload.is_long for workload in batch):
            self._owed_to_short = max(self._owed_to_short - seconds, 0)
        elif self._owed_to_short < max(MAX_DEBT_SECONDS, 3 * seconds):
            self._owed_to_short += seconds * (STREAM_DEBT_SHARE if is_stream else 1)

    def keep_only(self, workloads: Collection[Workload]) -> None:
        """Forget the callers that have no job left, and the debt of long work that has ended."""
        callers = {workload.caller for workload in workloads}
        self._recent_seconds = {name: used for name, used in self._recent_seconds.items() if name in callers}
        if not any(workload.is_long for workload in workloads):
            self._owed_to_short = 0.0

    def must_yield(self, workload: Workload) -> bool:
        return workload.is_long and self._owed_to_short > 0

    def delays(self, workloads: Collection[Workload]) -> dict[str, float]:
        """Return how much later the jobs of each caller are due who has had more than an equal share."""
        jobs = Counter(workload.caller for workload in workloads if not workload.suspended)
        return {
            caller: DELAY_PER_JOB_SECONDS * (count - 1)
            for caller, count in jobs.items()
            if self._recent_seconds.get(caller, 0) * len(jobs) > self._total_seconds
        }
