"""The comparison of summaries, on real scans of a pretend run. `benchmarks/health.py` does it on real training."""

import base64
import io
import json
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
from ckptsync.model.comparison import Summarised
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Order
from ckptsync.model.summary import MAX_HISTORY, Drift, Past, Row, Summary, Values, by_pattern, max_bytes, summarise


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
    assert outcomes([point(1), point(2), *lasting], setting="warn") == ["follows", "ruined", "follows", "follows"]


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


def test_another_model_is_no_suspect_and_leaves_the_first_a_fallback(point):
    found = last([point(1), point(2), point(3, weights(3, seed=5, prefix="critic."))])
    assert (found.outcome, [trouble.before.step for trouble in found.troubles]) == ("unusual", [2])


@pytest.mark.parametrize(
    ("loss", "outcome"), [(2.5, "follows"), (9, "unusual"), (None, "unusual"), (0, "unusual"), (1469, "ruined")]
)
def test_a_loss_far_outside_its_range_is_a_sign(point, loss, outcome):
    assert last([point(1, loss=2.2), point(2, loss=2.0), point(3, loss=loss)]).outcome == outcome


def test_a_missing_rank_is_a_sign_and_fewer_shards_are_not(point):
    def by_rank(ranks):
        return lambda folder, tensors: [save_file(tensors, folder / f"rank{n}.safetensors") for n in range(ranks)]

    assert "15 of the 16 files" in last([point(1, write=by_rank(16)), point(2, write=by_rank(15))]).reason
    assert last([point(1, write=in_shards), point(2)]).outcome == "follows"


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(count=st.sampled_from([1, 900, 2000, 2001, 9000]), letter=st.sampled_from('aé"😀'), length=st.integers(1, 300))
def test_a_summary_is_bounded_for_any_model(count, letter, length):
    random = np.random.default_rng(count)

    def row(number):
        samples = base64.b64encode(random.bytes(128)).decode()
        values = Values(*random.random(3).round(4), 10**12, 10**12, samples, int(random.integers(2**32)))
        return Row.of(f"{letter * length}{number}", "matrix", "float8_e4m3fnuz", (10**9,) * 2, values)

    def drift():
        marks = tuple(random.integers(2**32, size=96).tolist())
        return Drift(10**12, -0.1234, -0.1234, 1.234e300, 1.234e300, False, None, 1.234e300, marks, 1e12)

    files = by_pattern((f"{letter * length}{'x' * n}", 10**12) for n in range(100))
    summary = summarise(map(row, range(count)), facts=Summary(files=files))
    pasts = (Past(round(3 * a, 2), round(9 * b, 1), int(8 * c), a > b, b > c) for a, b, c in random.random((count, 3)))
    rows = [row._replace(past=past) for row, past in zip(summary.rows, pasts, strict=False)]
    stored = summary.replace(rows=rows, history=[drift() for _ in range(MAX_HISTORY)]).encode()
    assert len(stored) <= max_bytes(count)
    assert sum(row.pieces for row in Summary.decode(stored, "").rows) == count


def experts(step, count):
    start, moves = (np.random.default_rng(seed).normal(0, 0.02, (count, 16, 16)) for seed in (0, step))
    name = "model.layers.{}.block_sparse_moe.experts.{}.w1.weight"
    return {name.format(*divmod(n, 64)): t.astype(np.float32) for n, t in enumerate(start + 0.1 * moves)}


@pytest.mark.parametrize("count", [1990, 4000])
def test_one_matrix_that_is_initialised_anew_shows_among_thousands(point, count):
    saves, ruined = [point(step, experts(step, count)) for step in (1, 2, 3)], experts(4, count)
    ruined[name := [*ruined][77]] = experts(0, count)[[*ruined][5]]
    assert outcomes(saves) == ["follows", "follows"]
    found = last([*saves, point(4, ruined)])
    assert (found.outcome, name in found.reason) == ("ruined", True)


def test_zeros_show_in_a_model_with_too_many_tensors_for_a_row_each(point):
    saves, ruined = [point(step, experts(step, 14_000)) for step in (1, 2)], experts(3, 14_000)
    ruined[name := [*ruined][77]][:] = 0
    assert saves[0].summary.buckets and outcomes(saves) == ["follows"]
    assert f"tensor {name} has become zeros" in last([*saves, point(3, ruined)]).reason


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


def troubles(points):
    """Of each open one, the step of its fallback."""
    return [trouble.before.step for trouble in last(points).troubles]


def with_losses(point, *losses, name="loss", ruin=dict, first_ruined=0):
    return [
        point(10 * n, (ruin if n >= first_ruined else dict)(weights(n)), **{name: loss} if loss else {})
        for n, loss in enumerate(losses, 1)
    ]


@pytest.mark.parametrize(
    ("losses", "fallbacks"),
    [
        ((4, 3, 2.5, 2.4, 2.5, 2.3), []),
        ((4, 3, 2.5, 2.4, 2.3, 9, 9, 9, 9, 9), [50]),
        ((4, 3, 2.5, 2.4, 2.3, 9, 9, 2.4), []),
        ((2, 2, 2, 2.4, 2.9, 3.5, 4.2, 5), [30]),
        ((2, 2, 2, 4, 4, 4, 4, 4, 4, 9, 20, 30), [30, 90]),
        ((2, 2, 2, 4, 4, 4, 4, 4, 9, 9, 9, 9, 9, 19), [30, 130]),
        ((2, 2, 2, *(2 * 1.05**n for n in range(1, 16))), [50]),
        ((2.7, 2.7, 2.7, 3.3, 3.2, 3.3, 3.2, 3.3), [30]),
        ((2.8, 2.7, 2.7, 1.8, 0.04, 0.006, 0.003), [30]),
        ((2.8, 2.7, 2.7, 1.8, 1.7, 1.1, 1), []),
        ((-0.1, 0.2, -0.3, 0.1, 0.4), []),
    ],
    ids=["calm", "lasting", "passing", "slow", "two", "three", "creeping", "small", "collapse", "stairs", "about zero"],
)
def test_a_change_of_the_loss_keeps_the_save_before_it_until_it_has_passed(point, losses, fallbacks):
    assert troubles(with_losses(point, *losses)) == fallbacks


def test_overfitting_is_no_trouble_and_an_evaluation_that_soars_is(point):
    def run(*evaluations):
        return [point(n, loss=1 / n, eval_loss=value) for n, value in enumerate(evaluations, 1)]

    assert (troubles(run(0.35, 0.5, 0.7, 0.95)), troubles(run(3.9, 3.7, 3.7, 6.0))) == ([], [3])


@pytest.mark.parametrize(
    ("ruin", "losses", "outcome"),
    [
        (ruins.zeroed_block, (2, 2, 2, 2.1, 2), "unusual"),
        (ruins.zeroed_block, (2, 2, 2, 4, 3.9), "ruined"),
        (ruins.zeroed_block, (2, 2, 2, 2, 2), "ruined"),
        (ruins.zeroed_block, (None,) * 5, "ruined"),
        (ruins.huge_weight, (2, 2, 2, 2.1, 2), "ruined"),
    ],
    ids=["a usual loss", "a high loss", "a log that lags", "no loss", "a value that no training gives"],
)
def test_a_suspect_is_cleared_only_if_training_goes_on_soundly_and_its_fallback_stays(point, ruin, losses, outcome):
    saves = with_losses(point, *losses, ruin=ruin, first_ruined=4)
    assert outcomes(saves)[-2:] == ["ruined", outcome]
    assert [(trouble.step, trouble.before.step) for trouble in last(saves).troubles] == [(40, 30)]
    assert last(saves).clears(saves[3].entry) == (outcome == "unusual")


def test_weights_that_stand_still_or_go_back_are_signs(point):
    saves = [point(step) for step in (10, 20, 30)]
    assert "bit for bit those of c30" in last([*saves, point(40, weights(30))]).reason
    assert last([*saves, point(31, weights(30))]).outcome == "follows"
    stale, stopped = (last([*saves, point(40, weights(40) | {MATRIX: weights(old)[MATRIX]})]) for old in (10, 30))
    assert (stale.outcome, "as in a save before" in stale.reason) == ("ruined", True)
    assert (stopped.outcome, f"{MATRIX} stopped changing" in stopped.reason) == ("unusual", True)


def test_one_lively_tensor_blinds_no_other(point):
    def lively(step):
        return weights(step) | {"queue": np.random.default_rng(step).normal(0, step, (256, 64)).astype(np.float32)}

    saves = [point(step, lively(step)) for step in (1, 2, 3)]
    assert MATRIX in last([*saves, point(4, ruins.SILENT["one matrix anew"][0](lively(4)))]).reason


@pytest.mark.parametrize("kind", ["zeroed matrix", "initialised anew", "huge weight"])
def test_averaged_weights_are_compared_as_weights(point, kind):
    def with_average(step, ruin=dict):
        def write(folder, tensors):
            as_safetensors(folder, tensors)
            save_file(ruin(weights(step)), folder / "ema.safetensors")

        return point(step, write=write)

    found = last([with_average(1), with_average(2), with_average(3, ruins.SILENT[kind][0])])
    assert (found.outcome, "(EMA) layers." in found.reason) == ("ruined", True)


@pytest.mark.parametrize("suffixes", [("_orig", "_mask"), ("_v", "_g")])
def test_pruning_and_weight_norm_only_rename_a_tensor(point, suffixes):
    wrapped = weights(1)
    wrapped |= dict.fromkeys((MATRIX + suffix for suffix in suffixes), wrapped.pop(MATRIX))
    assert outcomes([point(1, {name: tensor.copy() for name, tensor in wrapped.items()}), point(2)]) == ["follows"]


@pytest.mark.parametrize(
    ("file", "before", "after", "outcome"),
    [
        ("tokenizer.json", {"model": {"vocab": {"a": 0, "b": 1}}}, {"model": {"vocab": {"a": 1, "b": 0}}}, "unusual"),
        ("tokenizer.json", {"model": {"vocab": {"a": 0}}}, {"padding": {}, "model": {"vocab": {"a": 0}}}, "follows"),
        ("config.json", {"model_type": "x", "rope_theta": 1e4}, {"model_type": "x", "rope_theta": 1e6}, "unusual"),
        ("config.json", {"model_type": "x", "use_cache": True}, {"model_type": "x", "use_cache": False}, "follows"),
        ("config.json", {"lr": 0.1}, {"lr": 0.01}, "follows"),
    ],
)
def test_a_changed_vocabulary_or_model_config_is_a_sign_until_it_is_changed_back(point, file, before, after, outcome):
    def beside(content):
        return lambda folder, tensors: (
            as_safetensors(folder, tensors),
            (folder / file).write_text(json.dumps(content)),
        )

    saves = [point(step, write=beside(content)) for step, content in enumerate([before, after, before], 1)]
    assert outcomes(saves[:2]) == [outcome]
    assert 1 not in troubles(saves)
