"""What a checkpoint from several nodes must pass: completeness, the scan and the forward pass."""

import json
import pickle
import re
import shutil

import pytest
from huggingface_hub import HfApi
from support import (
    listed,
    part,
    push_bad,
    steps,
    tensors,
)
from writers import play, rebuilt

import ckptsync


def test_nan_on_one_node_rejects_the_checkpoint(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1, nan=not node) for node in (0, 1)]
    node_push(parts[0], "me/run", 0)
    assert "model-rank0" in str(push_bad(parts[1], "me/run", node="1/2"))
    assert listed("me/run") == [(1, "rejected")]


def test_one_path_with_different_bytes_is_a_clear_error(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    (parts[1] / "config.txt").write_text("another")
    node_push(parts[0], "me/run", 0)
    assert "Nodes 0 and 1 have different bytes for config.txt" in str(push_bad(parts[1], "me/run", node="1/2"))
    assert "different bytes" in str(push_bad(parts[0], "me/run", node="0/2"))
    assert steps("me/run") == []


def test_a_union_that_lacks_a_shard_of_its_index_is_not_listed(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    shards = ", ".join(f'"w{n}": "model-rank{n}.safetensors"' for n in range(3))
    (parts[0] / "model.safetensors.index.json").write_text(f'{{"weight_map": {{{shards}}}}}')
    node_push(parts[0], "me/run", 0)
    assert "model-rank2.safetensors is missing" in str(push_bad(parts[1], "me/run", node="1/2"))


def test_a_file_that_every_node_has_counts_once(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    for folder in parts:
        tensors(folder / "embeddings.safetensors", 7)
    for node, folder in enumerate(parts):
        node_push(folder, "me/run", node)
    assert ckptsync.receipt("me/run")["checkpoints"][0]["tensors"] == 3


def small_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))


@pytest.fixture
def sharded(out):
    small_model().save_pretrained(out / "step-1", max_shard_size="40KB")
    return out / "step-1"


def test_nodes_that_share_a_disk_verify_the_checkpoint_between_them(hub, sharded, node_push, warm_forward):
    for node in (0, 1):
        node_push(sharded, "me/run", node, require="verified")
    assert listed("me/run") == [(1, "verified")]
    assert "config.json" in HfApi().list_repo_files("me/run", revision="verified")
    assert len(hub.stats()["commits"]) <= 2 + 4


def test_a_node_that_holds_the_model_verifies_it(hub, sharded, tmp_path, node_push, passing):
    tensors((other := tmp_path / "node1/step-1") / "state/model-rank1.safetensors", 1)
    # Node 0 sees by the other's part that the disk is not shared.
    node_push(other, "me/run", 1)
    node_push(sharded, "me/run", 0, check_python=passing["check_python"])
    assert listed("me/run") == [(1, "verified")]


def test_the_pass_of_one_node_counts_when_another_finishes(hub, out, tmp_path, node_push, passing):
    small_model().save_pretrained(folder := out / "step-1")
    tensors((other := tmp_path / "node1/step-1") / "optimizer-rank1.safetensors", 1, name="state.0.exp_avg")
    node_push(folder, "me/run", 0, check_python=passing["check_python"])
    node_push(other, "me/run", 1)
    assert listed("me/run") == [(1, "verified")]


def test_a_model_that_no_node_holds_is_intact_until_it_is_verified(hub, sharded, tmp_path, node_push, warm_forward):
    (other := tmp_path / "node1/step-1").mkdir(parents=True)
    shutil.move(max(sharded.glob("*.safetensors")), other)
    node_push(sharded, "me/run", 0)
    node_push(other, "me/run", 1)
    assert listed("me/run") == [(1, "intact")]
    assert ckptsync.verify("me/run").checkpoint.status == "verified"


def test_a_loader_that_fails_on_one_nodes_piece_rejects_nothing(hub, tmp_path, node_push, warm_forward):
    (loader := tmp_path / "loader.py").write_text(
        "import torch\ndef load(*_):\n    torch.nn.Linear(2, 2).load_state_dict({})"
    )
    parts = [part(tmp_path, 0, 1), play(tmp_path / "node1/step-1", [("rank1.pkl", pickle.dumps([0.5] * 9))])]
    node_push(parts[0], "me/run", 0, loader=f"{loader}:load")
    node_push(parts[1], "me/run", 1)
    assert listed("me/run") == [(1, "intact")]


def spread(root, saved, without=None):
    """Rank 1's files on node 1, and all else on node 0."""
    for path, what in saved.steps:
        if not (without and re.search(without, path)):
            play(root / f"node{int(bool(re.search('rank_1|rank_01', path)))}", [(path, what)])


@pytest.mark.parametrize(
    ("trainer", "lost"),
    [(rebuilt.zero3, "rank_1.*optim"), (rebuilt.verl, "actor/model.*rank_1")],
    ids=["DeepSpeed", "verl"],
)
def test_a_union_that_lacks_a_rank_is_not_listed(hub, tmp_path, node_push, trainer, lost):
    spread(tmp_path / "torn", trainer(), without=lost)
    node_push(tmp_path / "torn/node0", "me/torn", 0)
    assert "only 1 of " in str(push_bad(tmp_path / "torn/node1", "me/torn", node="1/2"))
    spread(tmp_path, trainer())
    for node in (0, 1):
        node_push(tmp_path / f"node{node}", "me/run", node)
    assert (steps("me/torn"), steps("me/run")) == ([], [500])


def test_the_first_node_waits_for_the_trainers_tracker(hub, tmp_path, node_push):
    spread(tmp_path, rebuilt.megatron_by_rank())
    (tracker := tmp_path / "node0" / rebuilt.TRACKER).write_text("50")
    node_push(tmp_path / "node1", "me/run", 1)
    assert "has not reached its step" in str(push_bad(tmp_path / "node0", "me/run", node="0/2"))
    tracker.write_text("100")
    node_push(tmp_path / "node0", "me/run", 0)
    assert steps("me/run") == [100]


def test_ready_when_holds_the_first_node_and_any_other_that_writes_the_marker(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(parts[1], "me/run", 1, ready_when="DONE")
    assert "DONE does not exist yet" in str(push_bad(parts[0], "me/run", node="0/2", ready_when="DONE"))
    (parts[0] / "DONE").touch()
    node_push(parts[0], "me/run", 0, ready_when="DONE")
    assert steps("me/run") == [1]
    (parts[1] / "DONE").touch()
    assert "DONE does not exist yet" in str(push_bad(part(tmp_path, 1, 2), "me/run", node="1/2", ready_when="DONE"))


def test_a_shard_in_a_folder_on_another_node_rejects_nothing(hub, tmp_path, node_push):
    folder, other = tmp_path / "node0/step-1", tmp_path / "node1/step-1"
    shards = {"a": "model-rank0.safetensors", "b": "shards/model-rank1.safetensors"}
    tensors(folder / shards["a"], 0, name="a")
    tensors(other / shards["b"], 1, name="b")
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    node_push(folder, "me/run", 0)
    node_push(other, "me/run", 1)
    assert listed("me/run") == [(1, "intact")]
