"""`check` and `diff`, which show what happened."""

import json
import os

import numpy as np
import pytest
from ruins import MATRIX, huge_weight, nan, save, zeroed_block
from support import cli, cli_json, contents, push_bad
from writers import play, real

import ckptsync


def test_check_goes_through_a_run_with_no_hub_and_says_where_the_trouble_began(hub, out):
    for step, ruin in enumerate([None, None, huge_weight, nan], 1):
        save(out, step, ruin, loss=1 / step)
    before = contents(out)
    hub.reset()
    shown = cli("check", out, code=4, env={"HF_TOKEN": ""}).stdout
    rows = [line.split()[:4] for line in shown.splitlines()[1:5]]
    assert rows == [
        ["checkpoint-1", "1", "intact", "1"],
        ["checkpoint-2", "2", "intact", "0.5"],
        ["checkpoint-3", "3", "suspect", "0.3333"],
        ["checkpoint-4", "4", "rejected", "0.25"],
    ]
    assert "since step 3" in shown and "before that is checkpoint-2" in shown and "holds NaN" in shown
    assert cli_json("check", out, code=4)["troubles"][0]["since_step"] == 3
    assert (hub.stats()["requests"], contents(out)) == ({}, before)


def test_check_passes_a_healthy_run_and_not_a_torn_last_save(hub, out):
    for step in (1, 2, 3):
        save(out, step)
    assert [one.status for one in ckptsync.check(out).saves] == ["intact"] * 3
    os.truncate(out / "checkpoint-3/model.safetensors", 500)
    with pytest.raises(ckptsync.BadCheckpoint, match="checkpoint-3 is incomplete") as raised:
        ckptsync.check(out)
    assert "model.safetensors" in raised.value.result.saves[-1].signs[0]


def test_check_runs_forward_passes_only_if_asked(hub, out):
    play(out, real.trainer().steps)
    assert [ckptsync.check(out, **asked).saves[-1].status for asked in ({}, {"device": "cpu"})] == [
        "intact",
        "verified",
    ]


def test_check_and_diff_name_what_is_wrong_with_their_arguments(hub, out):
    assert "no checkpoint" in cli("check", out, code=3).stderr
    assert "does not exist" in cli("diff", out / "a", out / "b", code=2).stderr
    assert "give DEST and two names" in cli("diff", out, code=2).stderr
    assert "holds 2 checkpoints" in cli("diff", save(out, 1).parent, save(out, 2), code=2).stderr


def test_diff_is_the_same_on_disk_and_on_the_hub_and_fetches_no_weights(hub, out):
    def changed(tensors):
        tensors = zeroed_block(tensors) | {"head.weight": np.ones((8, 8), np.float32)}
        return {name: tensor for name, tensor in tensors.items() if name != "layers.3.weight"}

    for folder, theta in ((save(out, 1), 1e4), (save(out, 2, changed), 1e6)):
        (folder / "model_config.json").write_text(json.dumps({"rope": {"theta": theta}, "layers": 4}))
        (folder / "trainer_state.json").touch()
    push_bad(out, "me/run")
    hub.faults({"match": "safetensors", "do": 418, "times": -1})
    stored = ckptsync.diff("me/run", "checkpoint-1", "checkpoint-2")
    assert stored == ckptsync.diff(out / "checkpoint-1", out / "checkpoint-2")
    assert (stored.changed[0].name, stored.new, stored.gone) == (MATRIX, ["head.weight"], ["layers.3.weight"])
    assert stored.config == {"model_config.json rope.theta": (1e4, 1e6)}
    shown = cli("diff", "me/run", "checkpoint-1", "checkpoint-2").stdout
    assert MATRIX in shown.splitlines()[2] and "0% → 25%" in shown and "10000.0 → 1000000.0" in shown
    assert len(cli_json("diff", "me/run", "checkpoint-1", "checkpoint-1")["unchanged"]) == 5
