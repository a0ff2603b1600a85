"""A request's life: it arrives on a port, may meet a cut or a fault, and is handed to its route."""

import contextlib
import select
import sys
import threading
import time
from dataclasses import replace
from http.server import ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ckptsync.testing import routes
from ckptsync.testing.faults import Cut
from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, as_json
from ckptsync.testing.wire import Wire, corrupted
from ckptsync.util.link import Link

XORB_UPLOAD, LFS_UPLOAD = "POST /v1/xorbs/", "PUT /lfs/"
UNTHROTTLED = Link(lambda: 0)


class Port(ThreadingHTTPServer):
    """One address of a Hub, behind a link of its own."""

    request_queue_size = 256

    def __init__(self, hub: Hub, number: int = 0, rate: float | None = None) -> None:
        super().__init__(("127.0.0.1", number), Connection)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.up, self.down = (Link(lambda: hub.settings.rate if rate is None else rate) for _ in range(2))

    def start(self) -> str:
        # A port lasts as long as the process, so it has no reason to wake up and look for a shutdown.
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 3600}, daemon=True).start()
        return self.url

    def open_another(self, rate: float | None) -> str:
        return Port(self.hub, rate=rate).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Clients get killed, and `clear` takes the files from under downloads.
        if not isinstance(sys.exception(), ConnectionError | FileNotFoundError):
            super().handle_error(request, client_address)


class Connection(Wire):
    """Raising `ConnectionError` anywhere in here closes the connection without a reply."""

    server: Port

    def setup(self) -> None:
        super().setup()
        self.own_link = Link(lambda: self.server.hub.settings.connection_rate)

    def serve(self) -> None:
        port, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        request = WebRequest(self.command, url.path, query, self.headers, port.url, time.time(), port.open_another)
        if url.path.startswith("/_control/"):
            self._serve_control(request)
        else:
            self._serve_client(request)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def _serve_control(self, request: WebRequest) -> None:
        request.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.hub.lock:
            try:
                reply = routes.dispatch(self.server.hub, request)
            except (LookupError, TypeError, ValueError) as mistake:
                reply = Refusal(400, f"{request.path}: {mistake}").reply()
        self.send(reply, UNTHROTTLED, lambda _: None)

    def _serve_client(self, request: WebRequest) -> None:
        hub, line = self.server.hub, f"{request.method} {request.path}"
        with contextlib.ExitStack() as cleanup:
            with hub.lock:
                epoch = hub.epoch
                hub.counters.log.append(line)
                if line.startswith(XORB_UPLOAD) and hub.counters.first_xorb_at is None:
                    hub.counters.first_xorb_at = request.arrived
                carried_out, answered = hub.cut.next_request() if hub.cut else (True, True)
                if carried_out and line.startswith((XORB_UPLOAD, LFS_UPLOAD)):
                    request.upload = hub.blobs.new_upload()
                    request.upload.touch()
                    cleanup.callback(request.upload.unlink, missing_ok=True)

            def count(up: int = 0, down: int = 0) -> None:
                with hub.lock:
                    if hub.epoch != epoch:
                        raise ConnectionError
                    hub.counters.bytes_up += up
                    hub.counters.bytes_down += down

            if not carried_out:
                # A client that is still sending would take an early reply for a reset, and retry.
                self.receive(lambda _: None, UNTHROTTLED, count)
            elif request.upload:
                with request.upload.open("r+b") as file:
                    self.receive(file.write, self.server.up, count)
            else:
                body = bytearray()
                self.receive(body.extend, self.server.up, count)
                request.body = bytes(body)
            reply = self._carry_out(request, line, epoch) if carried_out else None
        if reply and answered:
            self.send(reply, self.server.down, lambda sent: count(down=sent))
        else:
            self.send(Cut.refusal().reply(), UNTHROTTLED, lambda _: None)

    def _carry_out(self, request: WebRequest, line: str, epoch: int) -> Reply:
        hub = self.server.hub
        with hub.lock:
            faults = hub.faults
            fault = next((fault for fault in faults if fault.strikes(line)), None)
        action = fault.do if fault else None
        if wait := hub.settings.latency + (fault.seconds if fault and action == "delay" else 0):
            time.sleep(wait)
        # A client that waits for its reply sends nothing more, so a readable socket means that it has left.
        while action == "hang" and hub.faults is faults and not self._readable_within(0.05):
            pass
        if action in ("hang", "reset"):
            raise ConnectionError
        if fault and isinstance(action, int):
            return fault.refusal().reply()
        request.fail_some = action == "fail_some"
        with hub.lock:
            if hub.epoch != epoch:
                raise ConnectionError
            reply = routes.dispatch(hub, request)
        if action == "lose_reply":
            return as_json({"error": "Gateway Timeout"}, 504)
        return replace(reply, body=corrupted(reply.body)) if action == "corrupt" else reply

    def _readable_within(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(seconds * 1000))
