"""`ckptsync.watch` in a real IPython kernel."""

import os
import signal
import sys
import time

import pytest
from jupyter_client.manager import KernelManager
from support import ROOT, listed, save, steps, until

import ckptsync

SETTINGS = "'out', 'me/run', keep=2, device='none'"


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.run(f"import sys, time, ckptsync; sys.path.append({str(ROOT / 'tests')!r}); from support import save")

    def run(self, code, interrupt_at=None):
        """Returns what the cell has shown. The Stop button is pressed once that includes `interrupt_at`."""
        shown = []

        def show(message):
            shown.append(text := message["content"].get("text") or message["content"].get("ename") or "")
            if interrupt_at and interrupt_at in text:
                time.sleep(0.2)
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=show, timeout=60, stop_on_error=False)
        return "".join(shown)


@pytest.fixture
def notebook(hub, tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("n"))
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


def test_a_block_sends_its_last_save_and_shows_trouble(notebook):
    shown = notebook.run(f"with ckptsync.watch({SETTINGS}):\n  save('out', 1)\n  save('out', 2, nan=True)")
    assert "holds NaN" in shown and "Error" not in shown
    assert listed("me/run") == [(2, "rejected"), (1, "intact")]


def test_the_stop_button_ends_a_block_and_not_a_handle(notebook):
    train = "save('out', {}); print('training', flush=True); time.sleep(100)"
    assert "KeyboardInterrupt" in notebook.run(f"with ckptsync.watch({SETTINGS}): {train.format(1)}", "training")
    assert steps("me/run") == [1]
    assert "KeyboardInterrupt" in notebook.run(f"w = ckptsync.watch({SETTINGS}); {train.format(2)}", "training")
    assert notebook.run("print(w.status()['process'])") == "running\n"
    assert notebook.run("save('out', 3); print(w.stop()['safe'])") == "True\n"
    assert steps("me/run") == [3, 2]


@pytest.mark.parametrize("how", ["shutdown", "killed"])
def test_the_last_save_is_sent_when_the_kernel_ends(notebook, hub, how):
    hub.set(latency=0.1)
    notebook.run(f"w = ckptsync.watch({SETTINGS}); save('out', 1)")
    if how == "shutdown":
        notebook.manager.shutdown_kernel()
    else:
        notebook.manager.signal_kernel(signal.SIGKILL)
    until(lambda: [run["process"] for run in ckptsync.status()] == ["stopped"])
    assert listed("me/run") == [(1, "intact")]


def test_mistakes_raise_at_once_and_a_dead_daemon_is_reported(hub, out, caplog):
    for settings in ({"keep": -1}, {"restarts": 2}, {"spool": out / "inside"}):
        with pytest.raises(ckptsync.UsageError):
            ckptsync.watch(out, "me/run", **settings)
    first = ckptsync.watch(out, "me/run")
    save(out, 1)
    second = ckptsync.watch(out, "me/run")
    assert steps("me/run") == [1] and first.stop()["process"] == "running"
    os.kill(second.status()["pid"], signal.SIGKILL)
    until(lambda: "the daemon has ended" in caplog.text)
    assert not second.stop()["safe"]
