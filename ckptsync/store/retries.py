"""How long a failing request is tried again, and how its pauses are called off."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from ckptsync.config import tuning
from ckptsync.errors import Cancelled
from ckptsync.store.failures import Conflict, Transient
from ckptsync.util.log import log

T = TypeVar("T")


class Retries:
    """Belongs to one run. Any thread may use it, and `cancel` ends all its pauses."""

    def __init__(self, subject: str, cancel: threading.Event) -> None:
        self.subject, self.cancel = subject, cancel
        self.count = 0

    def sleep(self, seconds: float, cancel: threading.Event | None = None) -> None:
        if (cancel or self.cancel).wait(seconds):
            raise Cancelled

    def retrying(
        self,
        attempt: Callable[[], T],
        on: type[Exception] | tuple[type[Exception], ...] = Transient,
        cancel: threading.Event | None = None,
        headway: Callable[[], int] = lambda: 0,
    ) -> T:
        """Calls `attempt` until it succeeds or patience runs out. A job's own `cancel` can end the pauses.

        Patience runs from the first failure, and starts afresh whenever `headway` has grown since the last.
        """
        patience = tuning.seconds("patience")
        failures, failing_since, furthest, began_at = 0, 0.0, -1, time.monotonic()

        def asked_pause(state: tenacity.RetryCallState) -> float:
            return getattr(state.outcome and state.outcome.exception(), "retry_after", 0)

        def begin(_: tenacity.RetryCallState) -> None:
            nonlocal began_at
            began_at = time.monotonic()

        def count(_: tenacity.RetryCallState) -> None:
            nonlocal failures, failing_since, furthest
            if headway() > furthest:
                failures, failing_since, furthest = 0, time.monotonic(), headway()
            failures += 1

        def stop(state: tenacity.RetryCallState) -> bool:
            worn_out = failures >= 3 and time.monotonic() - failing_since > patience
            return worn_out or asked_pause(state) > 5 * patience

        def pause(state: tenacity.RetryCallState) -> float:
            unit = min(0.25, patience / 8)
            # Writers that collide must spread out over as long as their commits take.
            if isinstance(state.outcome and state.outcome.exception(), Conflict):
                unit = max(unit, 4 * (time.monotonic() - began_at))
            return asked_pause(state) + random.uniform(0, min(unit * 2 ** min(failures - 1, 20), patience / 4))

        def report(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            if not isinstance(error, Conflict):
                self.count += 1
                log.warning("retrying", run=self.subject, cause=getattr(error, "cause", None))

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(on),
            before=begin,
            after=count,
            wait=pause,
            stop=stop,
            sleep=lambda seconds: self.sleep(seconds, cancel),
            before_sleep=report,
            reraise=True,
        )(attempt)
