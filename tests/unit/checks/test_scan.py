"""What the scan makes of each float type and each kind of tensor."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ckptsync.checks.scan.worker import scan_here

NAN, INF = math.nan, math.inf
BYTE_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.fixture
def scanned(tmp_path):
    def run(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif name.endswith(".safetensors"):
                save_file(content, path)
            else:
                torch.save(content, path, _use_new_zipfile_serialization="legacy" not in name)
        return scan_here(tmp_path, list(files), part=False)

    return run


def sound():
    return {"fc.weight": torch.ones(4, 4), "fc.bias": torch.zeros(4)}


def holding(value):
    tensor = torch.ones(4, 4)
    tensor[2, 1] = value
    return tensor


def causal_mask():
    return torch.full((8, 8), -INF).triu(1)


@pytest.mark.parametrize("file", ["w.safetensors", "w.pt"])
@pytest.mark.parametrize("dtype", [*BYTE_FLOATS, "float16", "bfloat16"])
def test_bit_patterns_are_judged_as_torch_judges_them(scanned, file, dtype):
    dtype = getattr(torch, dtype)
    every = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    exact = every.view(dtype).double()
    assert scanned({file: {"w": every[exact.isfinite()].view(dtype)}}).outcome == "passed"
    for word, patterns in (("NaN", every[exact.isnan()]), ("infinity", every[exact.isinf()])):
        if len(patterns):
            result = scanned({file: {f"w{i}": pattern.repeat(2).view(dtype) for i, pattern in enumerate(patterns)}})
            count = f" ({len(patterns)} tensors are not finite)" if len(patterns) > 1 else ""
            assert result.reason == f"tensor w0 in {file} holds {word}{count}"


@pytest.mark.parametrize("file", ["w.pt", "legacy.pt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
def test_wide_floats_to_their_last_element(scanned, file, dtype):
    tensor = torch.full((100_001,), -torch.finfo(dtype).max, dtype=dtype)
    assert scanned({file: {"w": tensor}}).outcome == "passed"
    for value, word in ((NAN, "NaN"), (INF, "infinity"), (-INF, "infinity")):
        tensor[-1] = value
        result = scanned({file: {"w": tensor}})
        assert (result.outcome, result.reason) == ("failed", f"tensor w in {file} holds {word}")


def test_integers_are_not_floats(scanned):
    result = scanned({"w.safetensors": {"packed": torch.full((9,), -1, dtype=torch.int32), **sound()}})
    assert (result.outcome, result.tensors, result.weights) == ("passed", 3, 3)


def test_a_view_answers_only_for_its_own_elements(scanned):
    storage = holding(NAN)
    views = {"rows": storage[:2], "after": storage[3], "columns": storage[:, 2:], "wide": storage[:, :1].expand(4, 9)}
    assert scanned({"w.pt": views}).outcome == "passed"
    assert scanned({"w.pt": views | {"hit": storage.T[1:3]}}).reason == "tensor hit in w.pt holds NaN"


def test_tensors_are_found_inside_whatever_wraps_them(scanned):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4))
    module[0].weight.data = holding(NAN)
    assert scanned({"a.pt": {"model": module}}).reason == "tensor model.0.weight in a.pt holds NaN"
    tagged = holding(NAN)
    tagged.tensor_model_parallel = True
    assert scanned({"b.pt": {"w": tagged}}).reason == "tensor w in b.pt holds NaN"
    assert scanned({"c.pt": {"w": holding(NAN).to_sparse()}}).outcome == "failed"


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("model.safetensors", "embeddings.mask_token"),
        ("model.safetensors", "mask_decoder.weight"),
        ("model.safetensors", "up_sampler.0.weight"),
        ("model.safetensors", "score.weight"),
        ("model.safetensors", "opt.decoder.fc.weight"),
        ("model.safetensors", "mega.layers.0.ema_gate.damping"),
        ("model.safetensors", "bn.running_var"),
        ("ngram.safetensors", "table"),
        ("model_and_optim/w.pt", "fc.weight"),
        ("mp_rank_00/model_optim_rng.pt", "model.fc.weight"),
        ("state_rank0.pt", "model.fc.weight"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", "optimizer_state_dict.fp32_flat_groups.0"),
    ],
)
def test_infinity_in_weights_fails(scanned, file, name):
    result = scanned({"other.pt": sound(), file: {name: holding(INF)}})
    assert (result.outcome, result.reason) == ("failed", f"tensor {name} in {file} holds infinity")


@pytest.mark.parametrize(
    ("file", "name", "is_optimizer"),
    [
        ("optimizer.pt", "state.0.exp_avg_sq", True),
        ("optim_rank0.safetensors", "model.fc.weight.m", True),
        ("actor/optim_world_size_2_rank_0.pt", "state.0.v", True),
        ("ckpt.pt", "opt.state.0.v", True),
        ("ckpt.pt", "g_optimizer.nu", True),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", "optimizer_state_dict.single_partition_of_fp32_groups.0", True),
        ("ema.safetensors", "model.fc.weight", False),
        ("unet_ema/diffusion_pytorch_model.safetensors", "fc.weight", False),
        ("last.pth.tar", "state_dict_ema.fc.weight", False),
        ("last.ckpt", "state_dict.model_ema.fc.weight", False),
        ("custom_checkpoint_0.pkl", "shadow_params.0", False),
    ],
)
def test_nan_in_optimizer_or_ema_state_only_forbids_resuming(scanned, file, name, is_optimizer):
    result = scanned({"model.safetensors": sound(), file: {name: holding(NAN)}})
    assert (result.outcome, result.bad_state) == ("passed", f"tensor {name} in {file} holds NaN")
    assert (result.tensors, result.weights, result.has_optimizer) == (3, 2, is_optimizer)


@pytest.mark.parametrize(("file", "key"), [("ckpt.pt", "ema"), ("with_optimizer.pt", "model")])
def test_the_only_weights_are_the_model_whatever_they_are_called(scanned, file, key):
    assert scanned({file: {key: {"w": holding(NAN)}}}).outcome == "failed"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_healthy_infinities(scanned):
    from torch.ao.quantization import MinMaxObserver

    model = torch.nn.Linear(4, 4)
    model.observer = MinMaxObserver()
    model.register_buffer("future", causal_mask())
    model.register_buffer("alibi_mask", causal_mask() + torch.arange(8))
    optimizer = torch.optim.SGD(model.parameters())
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict(),
        "best_val_loss": torch.tensor(INF),
        "losses": torch.full((9,), NAN),
    }
    result = scanned({"ckpt.pt": state, "model.safetensors": model.state_dict()})
    assert (result.outcome, result.bad_state, result.has_optimizer) == ("passed", None, True)


def test_what_only_resembles_a_mask_fails(scanned):
    one_in_zeros = torch.zeros(8, 8)
    one_in_zeros[0, 0] = -INF
    for tensor in (one_in_zeros, -causal_mask(), causal_mask() + 1, torch.full((8, 8), -INF)):
        assert scanned({"w.pt": {"lora_B.weight": tensor}}).outcome == "failed"
    assert scanned({"w.pt": {"mask": holding(NAN)}}).outcome == "failed"


def test_a_model_of_zeros_fails_whatever_its_buffers_and_state_hold(scanned):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model.register_buffer("position_ids", torch.arange(4))
    model.register_buffer("future", causal_mask())
    for parameter in model.parameters():
        parameter.data.zero_().neg_()
    result = scanned({"ckpt.pt": {"model": model.state_dict(), "ema": sound(), "loss": torch.tensor(2.0)}})
    assert (result.outcome, result.reason, result.all_zero) == ("failed", "all weights are zero", True)


def test_zeros_in_one_file(scanned):
    zeros = {"w": torch.zeros(4, 4)}
    assert scanned({"model.safetensors": sound(), "head.safetensors": zeros}).outcome == "passed"
    result = scanned({"model.safetensors": zeros, "head.safetensors": sound()})
    assert result.reason == "all weights in model.safetensors are zero"


def test_what_is_ignored_and_what_is_unread(scanned, tmp_path):
    np.savez(tmp_path / "arrays.npz", w=np.array({"a": "dict"}))
    unread = {
        "arrays.npz": (tmp_path / "arrays.npz").read_bytes(),
        "model.gguf": b"GGUF and more",
        "model.weights.h5": b"\x89HDF\r\n\x1a\n" + bytes(99),
    }
    ignored = {"ckptsync-reference.safetensors": {"logits": holding(NAN)}, "config.json": b"{}", "notes.txt": b""}
    result = scanned(unread | ignored)
    assert (result.outcome, result.tensors, result.unread) == ("unread", 0, tuple(unread))


def test_a_torn_file_fails(scanned, tmp_path):
    scanned({"a/w.safetensors": sound()})
    result = scanned({"a/w.safetensors": (tmp_path / "a/w.safetensors").read_bytes()[:-4]})
    assert (result.outcome, result.reason) == (
        "failed",
        "a/w.safetensors ends 4 bytes before the end of its last tensor",
    )
