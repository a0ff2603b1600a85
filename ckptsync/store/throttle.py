"""`--max-rate`: a proxy on loopback, through which all requests and transfers go at one pace.

Xet sends each block as fast as it can and has no setting for that, but it does use a proxy. The bytes are passed on as
they are, so TLS still runs from end to end.
"""

import base64
import contextlib
import re
import secrets
import socket
import socketserver
import ssl
import threading
import urllib.request
import weakref
from urllib.parse import SplitResult, unquote, urlsplit

from ckptsync.util.link import Link

_PAYLOAD_SHARE = 0.95
"""The rest is for the headers of packets, and for acknowledgements."""
_LONGEST_HEAD = 1 << 16
_CONNECT_TIMEOUT = 30
_HOP_HEADERS = re.compile(rb"(?im)^(proxy-authorization|proxy-connection|connection):.*\r\n")


class Throttle:
    """Has no proxy until it is given a rate. Any thread may use it."""

    def __init__(self) -> None:
        self._proxy: _Proxy | None = None

    @property
    def rate(self) -> int:
        """Bytes a second in each direction, or 0 for no limit."""
        return self._proxy.rate if self._proxy else 0

    @property
    def url(self) -> str | None:
        """The proxy to use, while there is a limit."""
        return self._proxy.url if self._proxy and self.rate else None

    def set_rate(self, rate: int | None) -> None:
        if rate and not self._proxy:
            self._proxy = _Proxy()
            threading.Thread(target=self._proxy.serve_until_closed, daemon=True).start()
            weakref.finalize(self, self._proxy.socket.shutdown, socket.SHUT_RDWR)
        if self._proxy:
            self._proxy.rate = rate or 0

    def carry(self, count: int, *, is_upload: bool) -> None:
        """Waits for the turn of bytes that go by another way than the proxy."""
        if self._proxy:
            (self._proxy.up if is_upload else self._proxy.down).carry(count)

    def applied_to(self, environment: dict[str, str]) -> dict[str, str]:
        """Returns a child's environment, so that all its requests come here."""
        if not self.url:
            return environment
        kept = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        return kept | dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), self.url)


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.rate = 0
        self.up, self.down = (Link(lambda: self.rate * _PAYLOAD_SHARE) for _ in range(2))
        # Other users of the machine must not get to use our credentials for the real proxy.
        self.login = f"ckptsync:{secrets.token_hex(16)}"
        self.url = f"http://{self.login}@127.0.0.1:{self.server_address[1]}"

    def serve_until_closed(self) -> None:
        with self, contextlib.suppress(OSError):
            while True:
                self.process_request(*self.get_request())


class _Connection(socketserver.BaseRequestHandler):
    """A tunnel, or one plain request. It goes on to the proxy that the environment names, if there is one."""

    server: _Proxy

    def handle(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            head, body = _read_head(self.request)
            if base64.b64encode(self.server.login.encode()) not in head:
                self.request.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
                return
            method, target, rest = _HOP_HEADERS.sub(b"", head).split(b" ", 2)
            is_tunnel = method == b"CONNECT"
            url = urlsplit(("https://" if is_tunnel else "") + target.decode())
            proxy = _proxy_for(url)
            with self._connect(proxy or url, is_proxy=bool(proxy)) as remote:
                if is_tunnel and not proxy:
                    self.request.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    target = target if proxy else url._replace(scheme="", netloc="").geturl().encode()
                    extra = _login_for(proxy) + (b"" if is_tunnel else b"Connection: close\r\n")
                    body = b" ".join([method, target, rest]) + extra + b"\r\n" + body
                self._relay(remote, body, is_tunnel=is_tunnel)

    def _connect(self, url: SplitResult, *, is_proxy: bool) -> socket.socket:
        try:
            remote = socket.create_connection(
                (url.hostname, url.port or (443 if url.scheme == "https" else 80)), _CONNECT_TIMEOUT
            )
        except OSError as error:
            reply = f"HTTP/1.1 502 {error.strerror or 'Timed out'}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            self.request.sendall(reply.encode())
            raise
        # What fits into this buffer arrives at the link's own speed.
        remote.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, min(max(self.server.rate // 32, 16_384), 1 << 24))
        for end in (remote, self.request):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_proxy and url.scheme == "https":
            remote = ssl.create_default_context().wrap_socket(remote, server_hostname=url.hostname)
        remote.settimeout(None)
        return remote

    def _relay(self, remote: socket.socket, first: bytes, *, is_tunnel: bool) -> None:
        threading.Thread(target=_pump, args=(self.request, remote, self.server.up, first), daemon=True).start()
        reply = b""
        if not is_tunnel:
            # The client must not send another request, since only the first one's head is looked at.
            head, body = _read_head(remote)
            reply = _HOP_HEADERS.sub(b"", head) + b"Connection: close\r\n\r\n" + body
        _pump(remote, self.request, self.server.down, reply)


def _pump(source: socket.socket, sink: socket.socket, link: Link, first: bytes) -> None:
    with contextlib.suppress(OSError):
        data = first
        while data := data or source.recv(link.block()):
            block = data[: link.block()]
            data = data[len(block) :]
            link.carry(len(block))
            sink.sendall(block)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _read_head(source: socket.socket) -> tuple[bytes, bytes]:
    """Returns the lines before the empty one, and what was read past it."""
    data = b""
    while b"\r\n\r\n" not in data:
        if not (more := source.recv(4096)) or len(data) > _LONGEST_HEAD:
            raise ConnectionError
        data += more
    head, _, body = data.partition(b"\r\n\r\n")
    return head + b"\r\n", body


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    proxy = None if urllib.request.proxy_bypass(url.netloc) else proxies.get(url.scheme) or proxies.get("all")
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None


def _login_for(proxy: SplitResult | None) -> bytes:
    if not (proxy and proxy.username):
        return b""
    login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(login.encode())
