"""A save that passes its own checks and does not follow from the last good one, from `push` to `mark ok`."""

import os
import shutil
import urllib.request

import pytest
from huggingface_hub import HfApi
from ruins import MATRIX, huge_weight, save, weights, zeroed_block
from safetensors.numpy import save_file
from support import cli, contents, free_port, listed, pulled, push, push_bad, steps, until
from writers import tick

import ckptsync


@pytest.mark.anywhere
def test_a_suspect_is_kept_beside_the_last_good_one_until_it_is_accepted(dest, out, tmp_path):
    good = save(out, 1)
    push(out, dest, keep=1)
    save(out, 2, zeroed_block)
    error = str(push_bad(out, dest))
    assert f"values of tensor {MATRIX} have become zeros since checkpoint-1" in error and "checkpoint-2 ok`" in error
    lasting = save(out, 3, zeroed_block)
    push_bad(out, dest)
    assert listed(dest) == [(3, "suspect"), (1, "intact")]
    result = ckptsync.pull(dest, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(good) and "checkpoint-3 is suspect" in result.notes[0]
    assert ckptsync.mark(dest, "checkpoint-3", "ok").status == "intact"
    assert pulled(dest) == contents(lasting)
    save(out, 4, zeroed_block)
    push(out, dest)
    assert listed(dest) == [(4, "intact")]


def test_a_suspect_shows_everywhere_and_stays_off_the_verified_branch(hub, out, passing):
    push(good := save(out, 1), "me/run", **passing)
    push_bad(save(out, 2, huge_weight), "me/run", **passing)
    on_the_branch = HfApi().hf_hub_download("me/run", "model.safetensors", revision="verified", local_dir=out / ".hub")
    assert contents(out / ".hub")["model.safetensors"] == contents(good)["model.safetensors"], on_the_branch
    HfApi().hf_hub_download("me/run", "README.md", local_dir=out / ".hub")
    for shown in (cli("list", "me/run"), cli("status", "me/run", "--check", code=4), cli("verify", "me/run", code=4)):
        assert "suspect" in shown.stdout and "7e+36" in shown.stdout
    assert "7e+36" in (out / ".hub/README.md").read_text().replace("\\", "")
    assert "verified" in cli("mark", "me/run", "checkpoint-2", "ok").stdout
    cli("status", "me/run", "--check")


def test_accepting_a_suspect_accepts_those_that_follow_from_it_and_no_other(hub, out):
    save(out, 1)
    for step, ruin in ((2, zeroed_block), (3, zeroed_block), (4, lambda tensors: huge_weight(zeroed_block(tensors)))):
        save(out, step, ruin)
    push_bad(out, "me/run")
    assert [status for _, status in listed("me/run")] == ["suspect", "suspect", "suspect", "intact"]
    ckptsync.mark("me/run", "checkpoint-2", "ok")
    assert [status for _, status in listed("me/run")] == ["suspect", "intact", "intact", "intact"]


def test_a_passing_fault_heals_by_itself(hub, out):
    push(save(out, 1), "me/run", keep=1)
    push_bad(save(out, 2, huge_weight), "me/run")
    shutil.rmtree(out / "checkpoint-2")
    push(save(out, 3), "me/run")
    assert listed("me/run") == [(3, "intact")]


@pytest.mark.parametrize(("setting", "warns"), [("warn", True), ("off", False)])
def test_health_warn_reports_and_keeps_a_fallback_and_off_does_not_compare(hub, out, setting, warns):
    push(save(out, 1), "me/run", keep=1, health=setting)
    [checkpoint] = push(save(out, 2, huge_weight), "me/run").checkpoints[:1]
    assert (listed("me/run"), "7e+36" in checkpoint.reason) == ([(2, "intact"), *[(1, "intact")] * warns], warns)


def test_the_last_good_one_of_a_backlog_is_found_and_sent(hub, out):
    for step in range(1, 9):
        save(out, step, (lambda _, step=step: weights(step, seed=7)) if step > 4 else None)
    push_bad(out, "me/run", keep=2)
    assert listed("me/run") == [(8, "suspect"), (4, "intact"), (3, "intact")]
    hub.reset()
    push_bad(out, "me/run")
    assert hub.stats()["commits"] == []


def test_a_restart_from_scratch_is_reported_and_leaves_the_last_of_the_run_before(hub, out):
    for step in (10, 20, 30):
        save(out, step)
    push(out, "me/run", keep=2)
    tick()
    notes = push(save(out, 10, seed=7).parent, "me/run").notes
    assert any("the step went back from 30 to 10" in note for note in notes)
    assert listed("me/run") == [(10, "intact"), (30, "intact")]


def test_a_final_model_answers_for_the_rejected_checkpoint_whose_weights_it_has(hub, out):
    save(out, 1, eval_loss=1.0)
    save(out, 2, eval_loss=3.0)
    tick()
    (out / "final").mkdir()
    save_file(weights(2), out / "final/model.safetensors", {"format": "pt"})
    error = push_bad(out, "me/run", keep=1, metric="eval_loss", guard=1.2)
    assert "its weights are those of checkpoint-2" in str(error)
    assert pulled("me/run") == contents(out / "checkpoint-1")


def halves(root, step, ruin=None):
    """Node 1 has the matrix that is ruined."""
    tensors = (ruin or dict)(weights(step))
    for node in (0, 1):
        (folder := root / f"node{node}/step-{step}").mkdir(parents=True)
        save_file(dict([*tensors.items()][node::2]), folder / f"model-rank{node}.safetensors")


def test_ruin_on_one_node_makes_the_joined_checkpoint_suspect(hub, tmp_path, node_push):
    halves(tmp_path, 1)
    for node in (0, 1):
        node_push(tmp_path / f"node{node}", "me/run", node, keep=1)
    halves(tmp_path, 2, zeroed_block)
    node_push(tmp_path / "node1", "me/run", 1)
    assert MATRIX in str(push_bad(tmp_path / "node0", "me/run", node="0/2"))
    assert listed("me/run") == [(2, "suspect"), (1, "intact")]


def test_nodes_find_the_last_good_one_of_their_backlog(hub, tmp_path, node_push):
    for step in (1, 2, 3, 4):
        halves(tmp_path, step, huge_weight if step > 2 else None)
    node_push(tmp_path / "node1", "me/run", 1, keep=1)
    for node in (0, 1):
        push_bad(tmp_path / f"node{node}", "me/run", node=f"{node}/2")
    assert listed("me/run") == [(4, "suspect"), (2, "intact")]


def test_the_daemon_alerts_on_a_suspect_and_on_a_step_that_goes_back(hub, out, watch, webhook):
    (url, received), port = webhook, free_port()
    save(out, 5)
    daemon = watch(out, "me/run", "--keep", 1, "--settle", 0, "--prometheus", port, env={"CKPTSYNC_WEBHOOK": url})
    daemon.wait_for("intact")
    save(out.parent, 2, huge_weight).rename(out / "checkpoint-2")
    daemon.wait_for("went back", checkpoint="checkpoint-2")
    daemon.wait_for("suspect", checkpoint="checkpoint-2")

    def metrics():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}") as answer:
            return answer.read().decode()

    until(lambda: 'ckptsync_suspect_checkpoints{run="hf://me/run"} 1.0' in metrics())
    assert 'ckptsync_safe{run="hf://me/run"} 0.0' in metrics()
    until(lambda: [body["event"] for body in received] == ["went back", "suspect"])
    assert steps("me/run") == [2, 5]


def test_verify_does_not_clear_a_suspect_that_is_far_from_the_last_good_one(hub, out):
    for step in (1, 2, 3, 30):
        save(out, step, seed=7 * (step > 2))
    push_bad(out, "me/run", keep=1)
    with pytest.raises(ckptsync.BadCheckpoint, match="correlation"):
        ckptsync.verify("me/run")
    assert listed("me/run") == [(30, "suspect"), (2, "intact")]


def push_and_die(hub, out, **settings):
    """Leaves all but the first checkpoint pending."""
    hub.faults({"match": "resolve/.*checkpoint-[2-9]/model", "do": 418, "times": -1})
    with pytest.raises(ckptsync.Error):
        push(out, "me/run", **settings)
    hub.faults()
    shutil.rmtree(out)
    assert {status for step, status in listed("me/run") if step > 1} == {"pending"}


def test_what_a_dead_node_left_pending_is_compared_too(hub, out):
    good = contents(save(out, 1))
    save(out, 2, huge_weight)
    push_and_die(hub, out, keep=2)
    assert (pulled("me/run"), listed("me/run")) == (good, [(2, "suspect"), (1, "intact")])


def test_a_prune_during_the_check_does_not_spare_it_the_comparison(hub, out, tmp_path):
    push(save(out, 1), "me/run", keep=3)
    good = contents(save(out, 2))
    save(out, 3, huge_weight)
    push_and_die(hub, out)

    def another_writer(transfer):
        if transfer and 1 in steps("me/run"):
            cli("verify", "me/run", "checkpoint-2")
            cli("prune", "me/run", "--keep", 1)

    ckptsync.pull("me/run", tmp_path / "back", progress=another_writer)
    assert (contents(tmp_path / "back"), listed("me/run")) == (good, [(3, "suspect"), (2, "intact")])


@pytest.mark.parametrize(("ruin", "status"), [(None, "intact"), (huge_weight, "suspect"), (zeroed_block, "suspect")])
def test_one_whose_good_predecessors_were_pruned_is_compared_with_the_next(hub, out, ruin, status):
    for step in (1, 3):
        push(save(out, step), "me/run", keep=1)
    shutil.rmtree(out / "checkpoint-1")
    for path in save(out, 2, ruin).iterdir():
        os.utime(path, ns=((out / "checkpoint-3/model.safetensors").stat().st_mtime_ns - 1,) * 2)
    push(out, "me/run", keep=2)
    assert listed("me/run") == [(3, "intact"), (2, status)]


def test_the_last_good_one_is_found_in_a_backlog_that_is_too_long_to_scan(hub, out):
    for step in range(1, 131):
        save(out, step, huge_weight if step > 20 else None)
    push_bad(out, "me/run", keep=1)
    assert listed("me/run") == [(130, "suspect"), (20, "intact")]


def test_an_export_is_compared_with_the_checkpoints_beside_it(hub, out):
    good = save(out, 1)
    tick()
    (out / "export").mkdir()
    save_file(huge_weight(weights(1)), out / "export/model.safetensors")
    assert "export is suspect" in str(push_bad(out, "me/run"))
    assert pulled("me/run") == contents(good)
