"""The choice of device, and how the figures for it are read."""

import pytest

from ckptsync.checks.forward import Options
from ckptsync.checks.forward.device import GIB, Gpu, Placement, Unavailable, choose, has_rocm, visible
from ckptsync.util import memory

HOST = 64 * GIB


def card(free: int, uuid: str = "GPU-aa", total: int = 80, shareable: bool = True) -> Gpu:
    return Gpu(uuid, "H100", total * GIB, free * GIB, shareable)


@pytest.mark.parametrize(
    ("device", "cards", "expected", "gib"),
    [
        ("auto", [], "cpu", 32),
        ("auto", [card(19)], "cuda:0", 4),
        ("auto", [card(11)], "cuda:0", 2),
        ("auto", [card(19), card(70), card(30)], "cuda:1", 4),
        ("auto", [card(9)], "cpu", 32),
        ("auto", [card(6, total=8)], "cuda:0", 3),
        ("auto", [card(80, shareable=False), card(19)], "cuda:1", 4),
        ("cuda", [card(2), card(19)], "cuda:1", 4),
        ("cuda:0", [card(19), card(70)], "cuda:0", 4),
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
        ("cuda", [Gpu("GPU-aa", "A100", GIB, GIB, shareable=False, has_mig=True)], "the GPU is in MIG mode", False),
        ("cuda", [card(2, total=2)], "the GPU is too small", False),
    ],
)
def test_cuda_waits_only_where_waiting_can_help(device, cards, reason, retry):
    answer = choose(Options(device), cards, HOST)
    assert isinstance(answer, Unavailable) and answer.reason.startswith(reason) and answer.retry is retry


def test_the_memory_setting_leaves_the_trainer_its_headroom():
    assert choose(Options(memory=GIB), [card(19)], HOST) == Placement("cuda:0", GIB, GIB, card(19))
    assert choose(Options(memory=99 * GIB), [card(19)], HOST) == Placement("cuda:0", 10 * GIB, 32 * GIB, card(19))


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda"])
def test_a_pass_waits_while_its_libraries_do_not_fit(device):
    answer = choose(Options(device), [card(80)], 300_000_000)
    assert isinstance(answer, Unavailable) and "too little memory" in answer.reason and answer.retry


def test_the_libraries_count_against_the_hosts_memory():
    placement = choose(Options(), [card(80)], GIB)
    assert (placement.device, placement.memory) == ("cpu", GIB // 4) and "too little" in placement.why_not_the_gpu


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


def machine_with(root, files):
    for name, text in (files | {"proc/meminfo": "MemFree:  1 kB\nMemAvailable:  8000 kB\n"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(("limit", "expected"), [("max", 8_192_000), ("5000000", 3_999_000), ("5", 0)])
def test_a_jobs_memory_limit_counts(tmp_path, limit, expected):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": f"{limit}\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000000\nfile 3000000\nshmem 1000\n",
    }
    assert memory.available(machine_with(tmp_path, files)) == expected


@pytest.mark.parametrize(("limit", "expected"), [(2**63 - 4096, 8_192_000), (5_000_000, 3_999_000)])
def test_a_limit_of_cgroup_v1_counts(tmp_path, limit, expected):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n",
        "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": f"{limit}\n",
        "sys/fs/cgroup/memory/slurm/job_7/memory.stat": "total_cache 3000000\ntotal_rss 1000000\ntotal_shmem 1000\n",
    }
    assert memory.available(machine_with(tmp_path, files)) == expected


def test_rocm_is_known_by_its_device_file(tmp_path):
    assert not has_rocm(tmp_path) and has_rocm(machine_with(tmp_path, {"dev/kfd": ""}))
