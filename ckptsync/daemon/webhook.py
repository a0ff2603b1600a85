"""One webhook, told once about each change of state. It has its own thread, so it can block nothing."""

import html
import json
import queue
import re
import threading
import time
import urllib.request

import tenacity
from pydantic import SecretStr

from ckptsync.daemon.worker import Worker
from ckptsync.errors import NeedsPerson
from ckptsync.model.destination import Destination
from ckptsync.model.record import fingerprint
from ckptsync.model.standing import problem_of
from ckptsync.report.status import RunStatus
from ckptsync.run.events import Event, Judged, NewLine, WentBack
from ckptsync.util import secrets, state, text
from ckptsync.util.log import log

_DISCORD_LINK = re.compile(r"[\\\[\]<]|(?<=http):|(?<=https):", re.IGNORECASE)
"""What a backslash must go before, so that no link is made of the text."""


class Webhook:
    """Posts what is wrong with a checkpoint as it is found, and a run's troubles when they begin and end."""

    def __init__(self) -> None:
        self.url: SecretStr | None = None
        self._queue: queue.Queue[tuple[SecretStr, dict[str, object]]] = queue.Queue()
        self._raised: dict[str, dict[str, str]] = {}
        threading.Thread(target=self._deliver_for_ever, daemon=True).start()

    def on_event(self, dest: Destination, event: Event) -> None:
        """Any thread may call this."""
        name, problem = event.entry.name, problem_of(event.entry)
        match event:
            case WentBack():
                self.post(str(dest), "went back", f"at {name}, {event.words}")
            case NewLine(entry=entry, other=other) if entry.series == other.series and not entry.order.generation:
                self.post(str(dest), "new line", event.words(dest))
            case Judged(alarm=str(alarm)):
                self.post(str(dest), problem.kind if problem else "unusual", alarm)

    def observe(self, worker: Worker, status: RunStatus) -> None:
        """Posts what has changed since the last status. Only the main thread calls this."""
        if not (self.url and (worker.has_tried or status.stalled)):
            return
        # What was raised is kept on disk, so that a restart does not raise it again.
        memory = state.home() / "alerts" / f"{fingerprint([status.dest, status.source, state.host()])}.json"
        if status.dest not in self._raised:
            self._raised[status.dest] = state.load(memory)
        before, now = self._raised[status.dest], {}
        if status.behind:
            waited = text.duration(time.time() - (status.waiting_since or 0))
            now["behind"] = f"a checkpoint has waited {waited} for a good copy. {status.error or ''}".strip()
        if status.stalled:
            now["stalled"] = status.stalled
        for problem in status.of_kind("gone", "marked bad", "stuck"):
            now[problem.kind] = str(problem.as_error(status.dest))
        if isinstance(worker.error, NeedsPerson):
            now["needs a person"] = str(worker.error)
        elif worker.error and "needs a person" in before:
            now["needs a person"] = before["needs a person"]
        for event in now.keys() - before.keys():
            self.post(status.dest, event, now[event])
        if not now and status.of_kind("rejected", "suspect", "damaged", "pending"):
            now = before
        if before and not now:
            self.post(status.dest, "recovered", "it is in order again")
        if now.keys() != before.keys():
            self._raised[status.dest] = now
            state.save(memory, now)

    def flush(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.05)

    def post(self, dest: str, event: str, message: str) -> None:
        if self.url and self._queue.qsize() < 100:
            line = text.printable(secrets.redacted(f"ckptsync {dest}: {message}"))[:1900]
            # Slack reads `text` and Discord `content`. Neither may take a checkpoint's name for a mention or a link.
            content = _DISCORD_LINK.sub(r"\\\g<0>", line)[:2000]
            body = {"text": html.escape(line, quote=False), "content": content, "allowed_mentions": {"parse": []}}
            self._queue.put((self.url, {**body, "event": event, "run": dest}))

    def _deliver_for_ever(self) -> None:
        while True:
            url, body = self._queue.get()
            try:
                _deliver(url, body)
            except Exception as error:
                # The exception's own text may hold the URL.
                log.warning("the webhook failed", cause=str(getattr(error, "code", type(error).__name__)))
            self._queue.task_done()


@tenacity.retry(stop=tenacity.stop_after_attempt(4), wait=tenacity.wait_exponential(), reraise=True)
def _deliver(url: SecretStr, body: dict[str, object]) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": "ckptsync"}
    request = urllib.request.Request(url.get_secret_value(), json.dumps(body).encode(), headers)
    urllib.request.urlopen(request, timeout=10).close()
