"""Runs a Python script in a fork of a server that has imported its libraries, which takes most of a short run's time.

The script is unchanged and has a process of its own. Whatever is read at import stays as the server found it, so a
test that changes that, or is about starting up, starts its process in the usual way.

    warm.py ADDRESS MODULE…     is the server
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys


@contextlib.contextmanager
def server(name, *modules):
    """Gives the server's address. It ends with its input, however the tests end."""
    import subprocess

    address = f"ckptsync-tests-{name}-{os.getpid()}"
    command = [sys.executable, "-P", __file__, address, *modules]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline(), "the server did not start"
        yield address


class Process:
    """As much of `subprocess.Popen` as the tests use. `streams` are the descriptors for stdin, stdout and stderr."""

    def __init__(self, address, command, streams, env, cwd):
        self.returncode = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.connect(f"\0{address}")
        request = [list(map(str, command)), dict(env), os.path.realpath(cwd)]
        socket.send_fds(self._socket, [json.dumps(request).encode()], streams)
        self.pid = int(self._socket.recv(20))

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._socket], [], [], seconds)[0]:
            with self._socket:
                self.returncode = int(self._socket.recv(20))
        return self.returncode

    def wait(self, seconds=None):
        assert self.poll(seconds) is not None, "it did not end in time"
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(address, modules):
    """Returns only in a forked process, with the command that it is to run."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        print("ready", flush=True)
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as client:
                if not os.fork():
                    return _start(client)
    sys.exit()


def _start(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, *_ = socket.recv_fds(client, 200_000, 3)
    pid = os.fork()
    for number, stream in enumerate(streams):
        if not pid:
            os.dup2(stream, number)
        os.close(stream)
    if pid:
        _report_on(pid, client)
    command, env, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    return command


def _report_on(pid, client):
    """Sends the process's id and then its exit code, and kills it if the client goes away."""
    import threading

    client.send(b"%d" % pid)

    def kill_when_abandoned():
        with contextlib.suppress(OSError):
            client.recv(1)
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    with contextlib.suppress(OSError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    sys.argv = _serve(sys.argv[1], sys.argv[2:])
    with contextlib.ExitStack() as stack:
        if os.environ.get("SIMULATED_GPU") and os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("GPU-"):
            stack.enter_context(importlib.import_module("simulated_gpu").simulated_gpu())
        (runpy.run_path if "/" in sys.argv[0] else runpy.run_module)(sys.argv[0], run_name="__main__")
