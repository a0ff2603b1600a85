"""The choice of device, and how the figures for it are read."""

import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import push, save

from ckptsync.checks.forward import Options, describe_device, forward
from ckptsync.checks.forward.device import GIB, Placement, Unavailable, choose, visible
from ckptsync.checks.forward.machine import Gpu, gpus, host_memory
from ckptsync.errors import UsageError

HOST = 64 * GIB


def card(free: int, uuid: str = "GPU-aa", total: int = 80, shareable: bool = True) -> Gpu:
    return Gpu(uuid, "H100", total * GIB, free * GIB, shareable)


@pytest.mark.parametrize(
    ("device", "cards", "expected", "gib"),
    [
        ("auto", [], "cpu", 32),
        ("auto", [card(19)], "cuda:0", 10),
        ("auto", [card(19), card(70), card(30)], "cuda:1", 61),
        ("auto", [card(9)], "cpu", 32),
        ("auto", [card(8, total=8)], "cuda:0", 5),
        ("auto", [card(80, shareable=False), card(19)], "cuda:1", 10),
        ("cuda", [card(2), card(19)], "cuda:1", 10),
        ("cuda:0", [card(19), card(70)], "cuda:0", 10),
        ("cpu", [card(80)], "cpu", 32),
    ],
)
def test_the_emptiest_device_with_headroom(device, cards, expected, gib):
    placement = choose(Options(device), cards, HOST)
    assert (placement.device, placement.memory) == (expected, gib * GIB)


@pytest.mark.parametrize(
    ("device", "cards", "reason", "retry"),
    [
        ("cuda", [card(9)], "the GPU is busy, with 9.0 GiB free", True),
        ("cuda:0", [card(1), card(80)], "the GPU is busy", True),
        ("cuda", [], "no GPU is visible as cuda", False),
        ("cuda:1", [card(80)], "no GPU is visible as cuda:1", False),
        ("cuda", [card(80, shareable=False)], "the GPU cannot be shared", False),
        ("cuda", [card(2, total=2)], "the GPU is too small", False),
    ],
)
def test_cuda_waits_only_where_waiting_can_help(device, cards, reason, retry):
    answer = choose(Options(device), cards, HOST)
    assert isinstance(answer, Unavailable) and answer.reason.startswith(reason) and answer.retry is retry


def test_the_memory_setting_only_lowers_the_cap():
    assert choose(Options(memory=GIB), [card(19)], HOST) == Placement("cuda:0", GIB, GIB, card(19))
    assert choose(Options(memory=99 * GIB), [card(19)], HOST) == Placement("cuda:0", 10 * GIB, 32 * GIB, card(19))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("GPU-b,GPU-aa", [2, 0]),
        ("GPU-a", []),
        ("MIG-aa", []),
    ],
)
def test_cuda_visible_devices(setting, expected):
    cards = [card(1, "GPU-aa"), card(2, "GPU-ab"), card(3, "GPU-b")]
    assert visible(cards, setting) == [cards[index] for index in expected]


@pytest.mark.parametrize("settings", [{"device": "gpu"}, {"device": "cuda:"}, {"loader": "load.py"}, {"timeout": 0}])
def test_wrong_options_are_refused(settings):
    with pytest.raises(UsageError):
        Options(**settings)


@pytest.mark.parametrize(("limit", "expected"), [("max", 8_192_000), ("5000000", 3_999_000), ("5", 0)])
def test_a_jobs_memory_limit_counts(tmp_path, limit, expected):
    for name, text in {
        "proc/meminfo": "MemFree:  1 kB\nMemAvailable:  8000 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": f"{limit}\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000000\nfile 3000000\nshmem 1000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == expected


@pytest.fixture
def driver(monkeypatch) -> list[Gpu]:
    """Stands in for NVIDIA's library, and reports the cards that a test adds."""
    cards: list[Gpu] = []

    def no_mig(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": cards.__len__,
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetName": lambda gpu: gpu.name,
        "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=gpu.total, free=gpu.free),
        "DeviceGetComputeMode": lambda gpu: 0 if gpu.shareable else pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        "DeviceGetMigMode": no_mig,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return cards


def test_the_description_follows_nvml(driver, monkeypatch):
    assert describe_device(Options(memory=GIB // 4)) == "cpu, with up to 0.2 GiB"
    driver += [card(80, shareable=False), card(19, "GPU-b")]
    assert gpus() == driver
    assert describe_device(Options()) == "cuda:1 (H100), with up to 10.0 GiB"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert describe_device(Options("cuda")).startswith("none: no GPU is visible")


@pytest.fixture
def attempt(tmp_path):
    (tmp_path / "linear.py").write_text("import torch\nload = lambda *_: (torch.nn.Linear(2, 2), torch.ones(2))")
    return lambda device: forward(tmp_path, [], Options(device, f"{tmp_path}/linear.py:load"), threading.Event())


def test_a_busy_gpu_is_tried_again(driver, attempt):
    driver.append(card(3))
    result = attempt("cuda")
    assert (result.outcome, result.retry) == ("skipped", True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use CUDA")
def test_auto_falls_back_to_the_cpu_when_the_gpu_does_not_work(driver, attempt):
    driver.append(card(80))
    refused, result = attempt("cuda"), attempt("auto")
    assert (refused.outcome, refused.retry, refused.device, refused.device_name) == ("skipped", False, "cuda:0", "H100")
    assert (result.outcome, result.device, result.device_name) == ("passed", "cpu", None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use CUDA")
def test_a_checkpoint_that_met_a_busy_gpu_is_checked_again_until_a_pass_has_started(driver, hub, out, tmp_path):
    (loader := tmp_path / "linear.py").write_text("")
    folder, actions = save(out, 1), []

    def reason():
        actions.clear()
        settings = {"device": "cuda", "loader": f"{loader}:load", "progress": actions.append}
        return push(folder, "me/run", **settings).checkpoints[0].reason

    driver.append(card(3))
    assert "the GPU is busy" in reason()
    driver[0] = card(80)
    assert "this torch cannot use the GPU" in reason()
    assert ("this torch cannot use the GPU" in reason(), actions) == (True, [])
