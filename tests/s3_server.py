"""A real server for S3 on loopback, with made-up keys, and a proxy in front of it that can be cut."""

import contextlib
import functools
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BUCKET, KEY, SECRET = "checkpoints", "MADEUPKEYID12345", "made-up-secret-0123456789abcdef"


def without_an_account(home):
    """With these, no client finds the machine's own keys, or asks a cloud's metadata address for some."""
    files = {"AWS_CONFIG_FILE": str(home / "aws-config"), "AWS_SHARED_CREDENTIALS_FILE": str(home / "aws-credentials")}
    return files | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3Server(contextlib.ExitStack):
    def __init__(self, kind, folder):
        super().__init__()
        self.kind, self.folder, (self.port, *others) = kind, folder, _free_ports(8)
        self.env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        self.env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{self.port}"
        if kind == "minio":
            self._command = ["minio", "server", str(folder), "--address", f"127.0.0.1:{self.port}", "--quiet"]
        else:
            names = [
                "s3.port",
                "s3.port.grpc",
                *(f"{p}.port{g}" for p in ("master", "volume", "filer") for g in ("", ".grpc")),
            ]
            self._command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
            self._command += [f"-{name}={port}" for name, port in zip(names, [self.port, *others], strict=True)]
            self._command += ["-master.volumeSizeLimitMB=1024", "-volume.max=30", "-master.telemetry=false"]
            # Its catalog has a fixed port, which only one of several servers could have.
            self._command += ["-s3.port.iceberg=0"]

    def __enter__(self):
        assert shutil.which(self._command[0]), f"{self._command[0]} is not installed; `make test-s3` says how"
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder)} | settings | self.env
        log = self.enter_context((self.folder.parent / f"{self.folder.name}.log").open("w"))
        process = self.enter_context(subprocess.Popen(self._command, env=env, stdout=log, stderr=log))
        self.callback(process.kill)
        deadline = time.monotonic() + 90
        while True:
            try:
                with contextlib.suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
                    self.client.create_bucket(Bucket=BUCKET)
                self.client.put_object(Bucket=BUCKET, Key="is-up", Body=b"yes")
                return self
            except Exception:
                if time.monotonic() > deadline or process.poll() is not None:
                    self.close()
                    raise
                time.sleep(0.2)

    @functools.cached_property
    def client(self):
        return client_for(self.env["AWS_ENDPOINT_URL"])

    def new_prefix(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/run"

    def unfinished_uploads(self, key):
        return self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", [])


@functools.cache
def client_for(endpoint):
    import botocore.session
    from botocore.config import Config

    config = Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required")
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


class Proxy(ThreadingHTTPServer):
    """Passes requests on as they are. `fault` may answer for one: with a status, "reset" or "lose_reply"."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.port, self.log, self.fault = server.port, [], lambda _: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        """A client that was killed is no news."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Passing(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append(line := f"{self.command} {self.path}")
        fault, self.close_connection = self.server.fault(line), True
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "reset":
            return None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            content = (reply := connection.getresponse()).read()
        if fault != "lose_reply":
            self.send_response_only(reply.status)
            headers = {name.lower(): value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
            for name, value in ({"content-length": len(content)} | headers | {"connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = pass_on

    def log_message(self, *_):
        pass
