"""`save_reference`, and the comparison with what it left."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ckptsync.checks.forward.reference import save_reference
from ckptsync.checks.forward.worker.protocol import REFERENCE

from .test_forward import PLAIN, UP, check, edit, llama, names_in, plain, said

TOKENS = torch.arange(64)[None]


@pytest.mark.parametrize("memory", [1 << 30, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faithful_export_matches_exactly(tmp_path, dtype, memory):
    llama(tmp_path).to(dtype).save_pretrained(tmp_path)
    model = type(llama(tmp_path / "unused")).from_pretrained(tmp_path)
    save_reference(tmp_path, TOKENS, model(TOKENS).logits, rtol=1e-4, atol=1e-5, seed=7, tensors=21)
    result = check(tmp_path, memory)
    assert (said(result), result.seed, result.inputs) == ("passed", 7, {"0": (1, 64)})
    name = str(dtype).removeprefix("torch.")
    assert result.parity[0].model_dump() == {
        "name": "logits",
        "matches": True,
        "shape": (1, 64, 128),
        "dtype": name,
        "reference_shape": (1, 64, 128),
        "reference_dtype": name,
        "rtol": 1e-4,
        "atol": 1e-5,
        "max_abs_diff": 0,
        "mean_abs_diff": 0,
        "unequal": 0,
    }


def test_finite_damage_that_only_parity_can_see(tmp_path):
    model = llama(tmp_path)
    edit(tmp_path, lambda w: w[UP][32:].zero_())
    assert said(check(tmp_path)) == "passed"
    save_reference(tmp_path, TOKENS, model(TOKENS).logits)
    assert said(check(tmp_path)).startswith("failed: `logits` differs from the reference by up to")


def test_the_figures_of_a_mismatch(tmp_path):
    logits = llama(tmp_path)(TOKENS).logits.detach()
    logits[0, 0, :2] += torch.tensor([0.5, 1.5])
    save_reference(tmp_path, TOKENS, logits)
    (row,) = check(tmp_path).parity
    assert (row.matches, row.unequal) == (False, 2)
    assert (row.max_abs_diff, row.mean_abs_diff) == pytest.approx((1.5, 2 / logits.numel()))


def test_keyword_inputs_and_named_outputs(tmp_path):
    inputs = {"input_ids": TOKENS, "labels": TOKENS, "output_hidden_states": True}
    save_reference(tmp_path, inputs, llama(tmp_path)(**inputs))
    result = check(tmp_path)
    assert said(result) == "passed"
    assert [row.name for row in result.parity] == ["loss", "logits", *(f"hidden_states.{n}" for n in range(3))]


@pytest.mark.parametrize(
    ("outputs", "tensors", "expected"),
    [
        (lambda logits: logits[:, :3], None, "failed: `logits` has shape [1, 64, 128] where the reference has [1, 3"),
        (lambda logits: logits * torch.nan, None, "failed: `logits` differs from the reference by NaN"),
        (lambda logits: logits, 22, "failed: the model has 21 tensors where its reference expects 22"),
        (lambda logits: {"logits": logits, "value": logits}, None, "skipped: the reference has `value`"),
        (lambda logits: (logits,), None, "passed"),
        (lambda logits: logits.bfloat16(), None, "passed"),
    ],
)
def test_references_of_other_forms(tmp_path, outputs, tensors, expected):
    save_reference(tmp_path, TOKENS, outputs(llama(tmp_path)(TOKENS).logits), tensors=tensors)
    assert said(check(tmp_path)).startswith(expected)


@pytest.mark.parametrize("tensors", [20, 21])
def test_tied_weights_count_once_or_twice(tmp_path, tensors):
    save_reference(tmp_path, TOKENS, llama(tmp_path, tie_word_embeddings=True)(TOKENS), tensors=tensors)
    assert said(check(tmp_path)) == "passed"


@pytest.mark.parametrize(
    ("device", "factor", "tolerance", "outcome"),
    [
        ("cpu", 1.002, None, "failed"),
        ("cuda", 1.002, None, "passed"),
        ("cuda", 1.002, 1e-5, "skipped"),
        ("cuda", 1.5, 1e-5, "failed"),
    ],
)
def test_a_change_of_device_is_not_the_checkpoints_fault(tmp_path, device, factor, tolerance, outcome):
    logits = llama(tmp_path)(TOKENS).logits * factor
    path = save_reference(tmp_path, TOKENS, logits, rtol=tolerance, atol=tolerance)
    settings = json.loads(safe_open(path, "pt").metadata()["ckptsync"]) | {"device": device}
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored, path, {"ckptsync": json.dumps(settings)})
    assert check(tmp_path).outcome == outcome


def test_a_reference_replaces_the_loaders_inputs(tmp_path):
    features = torch.randn(5, 32)
    save_reference(tmp_path, features, plain(tmp_path)(features))
    result = check(tmp_path, loader=PLAIN)
    assert (said(result), result.parity[0].shape) == ("passed", (5, 10))


def test_an_unreadable_reference_proves_nothing(tmp_path):
    llama(tmp_path)
    save_file({"logits": torch.ones(2)}, tmp_path / REFERENCE)
    assert said(check(tmp_path)).startswith(f"skipped: {REFERENCE} cannot be read")


def test_a_refused_reference_leaves_the_old_one(tmp_path):
    before = save_reference(tmp_path, TOKENS, torch.ones(2)).read_bytes()
    with pytest.raises(ValueError, match="no tensor"):
        save_reference(tmp_path, TOKENS, {})
    with pytest.raises(ValueError, match="plain value"):
        save_reference(tmp_path, {"cache": object()}, torch.ones(2))
    with pytest.raises(ValueError, match="negative"):
        save_reference(tmp_path, TOKENS, torch.ones(2), atol=-1)
    assert names_in(tmp_path) == [REFERENCE] and (tmp_path / REFERENCE).read_bytes() == before
