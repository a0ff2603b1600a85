"""`probe_loss`, on a language model that has learned the text."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from support import cli, listed, push, push_bad, steps

import ckptsync
from ckptsync.checks.forward.worker.probe import TEXT

from .test_forward import adapter, build, check, edit, said
from .test_forward_models import GPT, T5

WORDS = {word: number for number, word in enumerate(dict.fromkeys(["?", *TEXT.split()]))}
TOKENS = torch.tensor([[WORDS[word] for word in TEXT.split()]])


def add_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def saved(model, folder):
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def trained():
    """The model after 20, 60 and 70 steps."""
    model, models = build("GPT2LMHeadModel", **GPT), {}
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(1, 71):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        models[step] = copy.deepcopy(model) if step in (20, 60, 70) else None
    return models


def test_it_is_the_models_own_loss_on_any_device(trained, tmp_path):
    expected = pytest.approx(trained[20](TOKENS, labels=TOKENS).loss.item(), abs=1e-3)
    folder = saved(trained[20], tmp_path)
    assert check(folder).probe.loss == expected
    assert check(folder, 4000, gpu=True).probe.loss == expected
    assert check(folder, probe="wool and ice the ferries timber").probe.loss > check(folder).probe.loss + 0.5


def test_an_adapter_uses_the_tokenizer_of_its_base(tmp_path):
    folder = adapter(tmp_path)
    assert check(folder).probe is None
    add_tokenizer(tmp_path / "base")
    assert check(folder).probe.loss == pytest.approx(4.85, abs=0.1)


def test_where_it_cannot_be_measured_the_pass_goes_on(trained, tmp_path):
    (saved(trained[20], tmp_path / "torn") / "tokenizer.json").write_text("{")
    saved(build("GPT2LMHeadModel", **GPT | {"vocab_size": 8}), tmp_path / "another vocabulary")
    saved(build("T5ForConditionalGeneration", **T5), tmp_path / "no decoder alone")
    assert [(said(result), result.probe) for result in map(check, tmp_path.iterdir())] == [("passed", None)] * 3


def test_it_serves_keep_best_and_shows_in_the_list(trained, hub, out, warm_forward):
    for step, model in ((1, trained[60]), (2, trained[70]), (3, trained[20]), (4, trained[20])):
        saved(model, out / f"step-{step}")
    push(out, "me/run", keep=1, keep_best=1, metric="probe_loss", health="off")
    assert steps("me/run") == [4, 2]
    assert "probe_loss" in cli("list", "me/run").stdout


def test_it_serves_the_guard(trained, hub, out, warm_forward):
    settings = {"keep": 1, "guard": 1.5, "metric": "probe_loss", "health": "off"}
    push(saved(trained[60], out / "step-1").parent, "me/run", **settings)
    assert "probe_loss" in str(push_bad(saved(trained[20], out / "step-2").parent, "me/run", **settings))
    assert listed("me/run") == [(2, "rejected"), (1, "verified")]


def test_losses_on_other_texts_are_not_compared(trained, hub, out, tmp_path, warm_forward):
    (other := tmp_path / "other.txt").write_text(" ".join(reversed(TEXT.split())))
    settings = {"keep": 1, "keep_best": 1, "guard": 1.5, "metric": "probe_loss"}
    (first,) = push(saved(trained[60], out / "step-60").parent, "me/run", **settings).checkpoints
    cli("verify", "me/run", "--probe", other)
    push(saved(trained[70], out / "step-70").parent, "me/run", probe=other, **settings)
    assert listed("me/run") == [(70, "verified"), (60, "verified")]
    assert ckptsync.list_checkpoints("me/run")[1].metrics == first.metrics


@pytest.mark.parametrize("step", [70, 7000])
def test_a_jump_holds_weights_that_look_healthy(trained, hub, out, warm_forward, step):
    push(saved(trained[60], out / "step-60").parent, "me/run", keep=1)
    # A converter that takes the wrong order of columns leaves every figure of every tensor as it was.
    folder = saved(trained[70], out / f"step-{step}")
    edit(folder, lambda w: w.update({"transformer.wte.weight": w["transformer.wte.weight"].roll(1, 1)}))
    assert "probe_loss" in str(push_bad(out, "me/run", keep=1))
    assert listed("me/run") == [(step, "suspect"), (60, "verified")]


@pytest.mark.parametrize(("data", "cause"), [(b"", "no text"), ("a text".encode("utf-16"), "UTF-8")])
def test_a_probe_that_is_no_text_is_refused(hub, out, tmp_path, data, cause):
    (tmp_path / "probe.txt").write_bytes(data)
    assert cause in cli("push", out, "me/run", "--probe", tmp_path / "probe.txt", code=2).stderr


DOWNLOAD = """
import huggingface_hub
files = ["config.json", "model.safetensors", "tokenizer.json"]
print(huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files))
"""


@pytest.mark.published
def test_a_published_model(outside_env):
    fetched = subprocess.run([sys.executable, "-c", DOWNLOAD], env=outside_env, capture_output=True, text=True)
    if fetched.returncode:
        pytest.skip("SmolLM2 cannot be downloaded")
    assert 2.8 < check(Path(fetched.stdout.strip())).probe.loss < 3.2
