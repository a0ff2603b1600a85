"""The scan's child process, and the merging of several nodes' scans."""

import json
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import save_file

from ckptsync.checks.scan import merge, scan
from ckptsync.checks.scan.worker import scan_here
from ckptsync.errors import Cancelled
from ckptsync.model.verdict import Scan


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("WARM_SCAN")
    save_file({"a": torch.zeros(4)}, tmp_path / "zeros.safetensors")
    save_file({"b": torch.ones(4)}, tmp_path / "öne s.safetensors")
    return tmp_path


@pytest.fixture
def break_numpy(tmp_path, monkeypatch):
    """Puts a module in the child's way, as a broken environment would."""

    def install(source):
        (tmp_path / "site").mkdir()
        (tmp_path / "site/numpy.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    return install


def test_the_child_answers(folder):
    result = scan(folder, ["zeros.safetensors", "öne s.safetensors"], threading.Event())
    assert result.replace(summary=None) == Scan(outcome="passed", tensors=2, weights=2)
    assert [(row.name, row.values.peak) for row in result.summary.rows] == [("a", 0), ("b", 1)]


def test_zeros_in_a_part_are_judged_by_the_merge(folder):
    zeros = scan(folder, ["zeros.safetensors"], threading.Event(), part=True)
    ones, nothing = scan_here(folder, ["öne s.safetensors"], part=True), scan_here(folder, [], part=True)
    assert (zeros.outcome, zeros.all_zero) == ("passed", True)
    assert merge([zeros, ones], folder) == scan_here(folder, ["zeros.safetensors", "öne s.safetensors"], part=False)
    assert merge([zeros, nothing], folder).reason == "all weights are zero"


def test_a_merge_is_as_bad_as_its_worst_part(folder):
    passed, skipped, failed = (Scan(outcome=outcome, reason=outcome) for outcome in ("passed", "skipped", "failed"))
    assert merge([passed, skipped], folder).outcome == "skipped"
    assert merge([skipped, failed, passed], folder).reason == "failed"


def test_a_crash_is_skipped_and_shows_neither_a_token_nor_a_path(folder, break_numpy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    break_numpy("import os\nraise ImportError(f'{os.environ.get(\"HF_TOKEN\")} in {__file__}')")
    result = scan(folder, ["zeros.safetensors"], threading.Event())
    assert result == Scan(outcome="skipped", reason="the tensor scan crashed: ImportError: None in numpy.py")


def test_a_hang_is_skipped_or_cancelled(folder, break_numpy):
    break_numpy("import time\ntime.sleep(60)")
    cancel = threading.Event()
    result = scan(folder, ["zeros.safetensors"], cancel, timeout=0.2)
    assert result == Scan(outcome="skipped", reason="the tensor scan ran out of time")
    cancel.set()
    with pytest.raises(Cancelled):
        scan(folder, ["zeros.safetensors"], cancel)


def test_a_file_that_is_gone_is_skipped(folder):
    for result in (scan(folder, ["gone.pt"], threading.Event()), scan_here(folder, ["gone.pt"], part=False)):
        assert result.outcome == "skipped"
        assert str(folder) not in result.reason


def test_the_child_stops_when_its_input_closes(folder):
    size = 1 << 33
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}).encode()
    with (folder / "sparse.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    request = json.dumps({"folder": str(folder), "names": ["sparse.safetensors"], "part": False, "python": ""})
    command = [sys.executable, "-m", "ckptsync.checks.scan.worker"]
    child = subprocess.run(command, input=request + "\n", text=True, capture_output=True, timeout=30)
    (folder / "sparse.safetensors").unlink()
    assert (child.returncode, child.stdout, child.stderr) == (1, "", "")


@pytest.mark.parametrize(("module", "loaded"), [("scan", "[]"), ("scan.worker", "['numpy']")])
def test_only_the_child_imports_numpy_and_neither_imports_torch(module, loaded):
    code = f"import sys, ckptsync.checks.{module}; print([m for m in ('numpy', 'torch') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == loaded
