"""The small checkpoints of a long backlog share their commits."""

import pytest
import ruins
from support import contents, listed, pulled, push

import ckptsync


def test_each_gets_its_own_verdict_in_far_fewer_commits(dest, hub, out):
    faults = {20: ruins.nan, 41: ruins.huge_weight}
    for step in range(1, 81):
        ruins.save(out, step, faults.get(step))
    assert len(push(out, dest, device="none").sent) == 80
    assert {step: status for step, status in listed(dest) if status != "intact"} == {41: "suspect", 20: "rejected"}
    assert pulled(dest, step=30) == contents(out / "checkpoint-30")
    assert "buckets" in dest or len(hub.stats()["commits"]) < 80


def test_one_that_cannot_be_read_back_stays_pending_until_it_can(hub, out):
    for step in range(1, 61):
        ruins.save(out, step)
    hub.faults({"match": "resolve/.*checkpoint-25/", "do": 418, "times": -1})
    with pytest.raises(ckptsync.Error):
        push(out, "me/run", device="none")
    assert dict(listed("me/run"))[25] == "pending" and dict(listed("me/run"))[26] == "intact"
    hub.faults()
    push(out, "me/run", device="none")
    assert listed("me/run") == [(step, "intact") for step in range(60, 0, -1)]
