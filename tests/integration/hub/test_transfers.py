"""The mover: when it runs, and in which order the bytes go."""

import os

import psutil
import pytest
from support import listed, push, save, tensors, until

pytestmark = pytest.mark.hub


def movers():
    return {child.pid for child in psutil.Process().children() if "ckptsync.store.mover" in " ".join(_command(child))}


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_one_mover_serves_a_buckets_records_and_then_ends(hub, out):
    before, seen = movers(), set()
    push(save(out, 1), "hf://buckets/me/store", progress=lambda _: seen.update(movers()))
    assert len((seen | movers()) - before) == 1
    until(lambda: not movers())


def test_a_mover_that_dies_while_it_is_idle_is_replaced(hub, out):
    killed = set()

    def kill(transfer):
        if transfer and transfer.action == "checking":
            for pid in movers() - killed:
                psutil.Process(pid).kill()
                killed.add(pid)

    until(lambda: not movers())
    push(save(out, 1), "hf://buckets/me/store", progress=kill)
    assert (len(killed), listed("hf://buckets/me/store")) == (1, [(1, "intact")])


def test_on_a_slow_link_one_file_is_read_back_while_the_next_goes_up(hub, out):
    for number in range(2):
        tensors(out / f"step-1/model-rank{number}.safetensors", number, size=40_000_000)
    hub.set(rate=15_000_000)
    samples = []
    push(out, "me/run", read_back="sampled", progress=lambda _: samples.append(hub.stats()))
    assert min(stats["bytes_up"] for stats in samples if stats["bytes_down"]) < 0.9 * samples[-1]["bytes_up"]


def test_a_push_keeps_its_pins_from_looking_orphaned(hub, out, tmp_path):
    beats = []

    def look(transfer):
        for folder in (tmp_path / "spool").iterdir() if transfer else ():
            if transfer.action == "checking":
                beats.append(folder.stat().st_mtime)
            elif transfer.action == "sending":
                os.utime(folder, (0, 0))

    push(save(out, 1), "me/run", spool=tmp_path / "spool", progress=look)
    assert beats[0] > 0
