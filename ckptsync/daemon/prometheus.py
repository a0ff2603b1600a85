"""Metrics for Prometheus. This is imported only if they are asked for."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ckptsync.daemon.worker import Worker
from ckptsync.errors import UsageError
from ckptsync.report.status import RunStatus

_GAUGES: dict[str, tuple[str, Callable[[RunStatus], float]]] = {
    "last_good_timestamp_seconds": ("When the newest good checkpoint was saved.", lambda s: s.newest_good_at or 0),
    "backlog_checkpoints": ("Checkpoints that wait to be sent or checked.", lambda s: len(s.waiting)),
    "stored_bytes": ("The size of the listed checkpoints.", lambda s: s.stored_bytes),
    "suspect_checkpoints": ("Listed checkpoints that do not follow from the last good one.", lambda s: s.suspects),
    "damaged_checkpoints": ("Listed checkpoints that cannot be restored.", lambda s: len(s.of_kind("damaged"))),
    "safe": ("1 if the newest checkpoint is good and can be restored.", lambda s: not s.trouble),
    "behind": ("1 if a checkpoint has waited for too long.", lambda s: s.behind),
    "failing": ("1 if the last attempt failed.", lambda s: bool(s.error)),
}


class _Runs(Collector):
    """Reads each run's figures when Prometheus asks for them."""

    def __init__(self, workers: Callable[[], Sequence[Worker]]) -> None:
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        runs = [(worker, worker.status()) for worker in self._workers()]
        for name, (meaning, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"ckptsync_{name}", meaning, labels=["run"])
            for _, status in runs:
                gauge.add_metric([status.dest], read(status))
            yield gauge
        sent = CounterMetricFamily("ckptsync_sent_bytes", "The size of the checkpoints sent.", labels=["run"])
        retries = CounterMetricFamily("ckptsync_retries", "Requests and transfers tried again.", labels=["run"])
        verdicts = CounterMetricFamily("ckptsync_verdicts", "Verdicts recorded.", labels=["run", "status"])
        for worker, status in runs:
            sent.add_metric([status.dest], worker.counts["bytes"])
            retries.add_metric([status.dest], worker.retries)
            for verdict in ("verified", "intact", "suspect", "rejected"):
                verdicts.add_metric([status.dest, verdict], worker.counts[verdict])
        yield from (sent, retries, verdicts)


def serve(host: str, port: int, workers: Callable[[], Sequence[Worker]]) -> Callable[[], None]:
    """Returns the function that stops it."""
    registry = CollectorRegistry()
    registry.register(_Runs(workers))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"Cannot serve metrics on {host}:{port} ({error.strerror}); choose another port.") from None

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop
