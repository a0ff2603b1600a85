"""The comparison of summaries, on real scans of a pretend run. `benchmarks/health.py` does it on real training."""

import io
import zipfile

import numpy as np
import pytest
import ruins
from hypothesis import given, settings
from hypothesis import strategies as st
from ruins import MATRIX, weights
from safetensors.numpy import save_file

from ckptsync.checks.scan.worker import scan_here
from ckptsync.model import health
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Order
from ckptsync.model.signs import Summarised
from ckptsync.model.summary import MAX_BYTES, MAX_HISTORY, Drift, Row, Summary, Values, summarise


def as_safetensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


def as_torch(folder, tensors):
    import torch

    torch.save({"model": {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}}, folder / "model.pt")


def as_zipped_torch(folder, tensors):
    import torch

    torch.save({name: torch.from_numpy(tensor) for name, tensor in tensors.items()}, data := io.BytesIO())
    with zipfile.ZipFile(folder / "model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("policy.pth", data.getvalue())


def as_dcp(folder, tensors):
    import torch
    from torch.distributed import checkpoint

    checkpoint.save({"model": {n: torch.from_numpy(t) for n, t in tensors.items()}}, checkpoint_id=folder, no_dist=True)


def as_npz(folder, tensors):
    np.savez_compressed(folder / "model.npz", **tensors)


def in_shards(folder, tensors):
    for number, (name, tensor) in enumerate(tensors.items()):
        save_file({name: tensor}, folder / f"model-{number}.safetensors")


@pytest.fixture
def point(tmp_path_factory):
    def scanned(step, tensors=None, write=as_safetensors, generation=0, **metrics):
        write(folder := tmp_path_factory.mktemp("save"), weights(step) if tensors is None else tensors)
        scan = scan_here(folder, [path.name for path in folder.iterdir()], part=False)
        facts = {"name": f"c{step}", "folder": f"c{step}", "digest": "0" * 64, "bytes": 1, "files": 1, "step": step}
        entry = Entry(**facts, saved_at=0, found_at=0, order=Order(generation, step, 0), metrics=metrics)
        return Summarised(entry, scan.summary)

    return scanned


def outcomes(points, **options):
    return [assessment.health.outcome for assessment in health.follow(None, points, **options)][1:]


def last(points):
    return [*health.follow(None, points)][-1].health


@pytest.mark.parametrize("kind", ruins.SILENT)
def test_a_ruined_save_is_named_with_its_sign(point, kind):
    ruin, words = ruins.SILENT[kind]
    found = last([point(1), point(2), point(3, ruin(weights(3)))])
    assert (found.outcome, found.compared_with) == ("ruined", "c2")
    assert words in found.reason


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("write", [as_torch, as_zipped_torch, as_dcp, as_npz, in_shards])
def test_every_format_is_compared_and_gives_the_same_values(point, write):
    saves = [point(step, write=write) for step in (1, 2)]
    assert saves[0].summary.weights_hash == point(1).summary.weights_hash
    saves += [point(3, ruins.zeroed_block(weights(3)), write), point(4, weights(0, seed=9), write)]
    assert outcomes(saves) == ["follows", "ruined", "ruined"]


@pytest.mark.parametrize("kind", ["zeroed block", "huge weight", "missing tensor"])
def test_some_signs_need_no_history(point, kind):
    assert outcomes([point(1), point(2, ruins.SILENT[kind][0](weights(2)))]) == ["ruined"]


def test_a_passing_fault_heals_and_a_lasting_one_stays(point):
    lasting = [point(step, ruins.zeroed_block(weights(step))) for step in (3, 4, 5)]
    assert outcomes([point(1), point(2), *lasting, point(6)]) == ["follows", "ruined", "ruined", "ruined", "follows"]
    assert outcomes([point(1), point(2), *lasting], hold=False) == ["follows", "ruined", "follows", "follows"]


@pytest.mark.parametrize("shape", [(2, 2), (4, 4), (100,), (64, 64)])
def test_fresh_random_tensors_at_every_step_raise_no_alarm(point, shape):
    random = np.random.default_rng(0)
    saves = [point(step, {f"w{n}": random.standard_normal(shape, np.float32) for n in range(3)}) for step in range(15)]
    assert set(outcomes(saves)) == {"follows"}


def test_what_starts_at_zero_may_grow(point):
    scales = (0, 1e-6, 1e-4, 1e-2, 1)
    assert set(outcomes([point(n, weights(n) | {MATRIX: s * weights(n)[MATRIX]}) for n, s in enumerate(scales)])) == {
        "follows"
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name: tensor.astype(np.float16) for name, tensor in tensors.items()},
        lambda tensors: {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()},
        lambda tensors: tensors | {MATRIX: np.pad(tensors[MATRIX], ((0, 64), (0, 0)))},
        lambda tensors: tensors | {"head.weight": np.zeros((64, 64), np.float32)},
    ],
    ids=["another dtype", "compiled", "a larger vocabulary", "a new head"],
)
def test_a_healthy_change_follows_and_is_the_same_model(point, change):
    found = last([point(1), point(2), point(3, change(weights(3)))])
    assert (found.outcome, found.compared_with) == ("follows", "c2")


def test_a_rollback_follows_and_a_restart_from_scratch_does_not(point):
    before = [point(step) for step in (10, 20, 30)]
    assert last([*before, point(11, generation=1)]).outcome == "follows"
    assert last([*before, point(10, weights(10, seed=5), generation=1)]).outcome == "ruined"


def test_another_model_is_not_compared(point):
    assert last([point(1), point(2), point(3, weights(3, seed=5, prefix="critic."))]).outcome == "not compared"


@pytest.mark.parametrize(("loss", "outcome"), [(2.5, "follows"), (9, "unusual"), (1469, "ruined")])
def test_a_loss_far_outside_its_range_is_a_sign(point, loss, outcome):
    assert last([point(1, loss=2.2), point(2, loss=2.0), point(3, loss=loss)]).outcome == outcome


def test_a_missing_rank_is_a_sign_and_fewer_shards_are_not(point):
    def by_rank(ranks):
        return lambda folder, tensors: [save_file(tensors, folder / f"rank{n}.safetensors") for n in range(ranks)]

    assert "15 of the 16 files" in last([point(1, write=by_rank(16)), point(2, write=by_rank(15))]).reason
    assert last([point(1, write=in_shards), point(2)]).outcome == "follows"


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(count=st.integers(1, 6000), letter=st.sampled_from('aé"😀'), length=st.integers(1, 300))
def test_a_summary_is_bounded_for_any_model(count, letter, length):
    values = Values(1.234e-30, 1.234e30, 0.123, 10**12, 10**12, "A" * 172)
    rows = [Row.of(f"{letter * length}{n}", "matrix", "float8_e4m3fnuz", (10**9,) * 2, values) for n in range(count)]
    history = [Drift(10**12, -0.1234, -0.1234, 1.234e300, 1.234e300, False, -1.2345678901234567e-300)] * MAX_HISTORY
    summary = summarise(rows, elements=[(f"{letter * length}{'x' * n}", 10**12) for n in range(100)])
    assert len(stored := summary.replace(history=history).encode()) <= MAX_BYTES
    assert sum(row.pieces for row in Summary.decode(stored, "").rows) == count


def test_ruin_shows_in_a_model_with_too_many_tensors_for_a_row_each(point):
    def experts(step):
        return {
            name: t[:16, :32].copy()
            for n in range(400)
            for name, t in weights(step, n, f"e{n}.").items()
            if t.ndim == 2
        }

    saves, ruined = [point(step, experts(step)) for step in (1, 2)], experts(3)
    ruined["e7.layers.2.weight"][:] = 0
    assert saves[0].summary.buckets
    assert outcomes([*saves, point(3, experts(3))]) == ["follows", "follows"]
    assert "tensor e7.layers.2.weight has become zeros" in last([*saves, point(3, ruined)]).reason


def test_a_lasting_fault_stays_however_many_saves_were_missed(point):
    anew = [point(step, weights(step, seed=7)) for step in (3, 30)]
    assert outcomes([point(1), point(2), *anew]) == ["follows", "ruined", "ruined"]


def test_a_failed_resume_is_ruin_however_long_the_run_was(point):
    assert last([point(39), point(40), point(1, weights(1, seed=7), generation=1)]).outcome == "ruined"


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda tensor: np.tile(tensor, 2), "follows"),
        (lambda tensor: tensor[:4], "ruined"),
        (lambda tensor: (tensor > 0).astype(np.int8), "ruined"),
    ],
    ids=["wider", "cut short", "integers"],
)
def test_a_model_may_grow_but_not_lose_its_values(point, change, outcome):
    changed = {name: change(tensor) for name, tensor in weights(3, seed=5).items()}
    assert last([point(1), point(2), point(3, changed)]).outcome == outcome


def test_a_matrix_that_is_resized_and_all_zeros_is_ruin(point):
    assert last([point(1), point(2, weights(2) | {MATRIX: np.zeros((80, 64), np.float32)})]).outcome == "ruined"
