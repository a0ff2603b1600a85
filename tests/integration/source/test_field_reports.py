"""Run folders that are modelled on public reports about other trainers."""

import io
import json
import struct

import numpy as np
import pytest
import torch
from support import cli, contents, push, push_bad, steps, tensors
from writers import tick

import ckptsync


def test_a_model_whose_tensors_grow_is_pruned(hub, out):
    """Gaussian splatting adds points through the first half of a run."""
    for step in (3000, 6000, 9000, 12000):
        tick()
        values = [torch.nn.Parameter(torch.randn(200 + step // 50, *shape)) for shape in [(3,), (1, 3), (15, 3), (4,)]]
        adam = {"state": {n: {"exp_avg": torch.ones_like(value)} for n, value in enumerate(values)}}
        torch.save(((3, *values, adam, 4.0), step), out / f"chkpnt{step}.pth")
        push(out, "me/run", keep=2)
    assert steps("me/run") == [12000, 9000]


def test_cached_features_are_no_checkpoint(hub, out, tmp_path):
    """RVC's folder holds only these before its first save."""
    (clips := out / "0_gt_wavs").mkdir()
    for clip in ("0_0", "0_1", "0_2", "1_0", "1_1", "1_2"):
        (clips / f"{clip}.wav").write_bytes(b"RIFF" + bytes(100))
        torch.save(torch.rand(30, 20), clips / f"{clip}.spec.pt")
    with pytest.raises(ckptsync.NoCheckpoint, match="does not look like a model"):
        push(out, "me/run")
    cli("resume", "me/run", out, code=3)


def test_dated_saves_in_a_folder_called_backup(hub, out):
    """OneTrainer."""
    for n in range(1, 5):
        tick()
        epoch, within = divmod(70 * n, 100)
        folder = out / f"backup/2026-03-01_1{n}-07-30-backup-{70 * n}-{epoch}-{within}"
        tensors(folder / "lora/lora.safetensors", n)
        tensors(folder / "optimizer/optimizer.safetensors", n, name="state.0.exp_avg")
        (folder / "meta.json").write_text(json.dumps({"train_progress": {"epoch": epoch, "global_step": 70 * n}}))
        push(out, "me/run", keep=2)
    assert steps("me/run") == [280, 210]


def test_a_pipeline_with_an_empty_array_and_a_table_of_one_byte(hub, out, tmp_path):
    """spaCy, whose weights are msgpack."""
    np.save(vectors := io.BytesIO(), np.zeros((0, 0), "float32"))
    files = {
        "config.cfg": b"[nlp]",
        "ner/model": b"\x81\xa6params\xc5\x10\x00" + np.random.default_rng(0).bytes(4096),
        "vocab/vectors": vectors.getvalue(),
        "vocab/lookups.bin": b"\x80",
    }
    for name, data in files.items():
        (out / "model-last" / name).parent.mkdir(parents=True, exist_ok=True)
        (out / "model-last" / name).write_bytes(data)
    push(out, "me/run")
    assert contents(ckptsync.resume("me/run", tmp_path / "new", in_place=True)) == files


def test_a_legacy_torch_file_that_two_writers_have_mixed_is_not_sent(hub, out):
    state = {"small": torch.randn(8, 32), "large": torch.randn(32, 32)}
    torch.save(state, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    whole = buffer.getvalue()
    first, second = sorted(
        (struct.pack("<q", t.numel()) + t.numpy().tobytes() for t in state.values()), key=whole.index
    )
    (out / "checkpoint.pth.tar").write_bytes(whole[: whole.index(first)] + second + first)
    assert "two processes write one file" in str(push_bad(out, "me/run"))
