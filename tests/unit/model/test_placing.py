"""Which series a name is of, and which line a save continues."""

import itertools

import pytest

from ckptsync.model import lines, retention
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.manifest import Order
from ckptsync.model.naming import series_of
from ckptsync.model.placing import Claims, place

_clock = itertools.count(1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("checkpoint-100", "checkpoint-200"),
        ("epoch=0-step=100.ckpt", "epoch=1-step=200-v1.ckpt"),
        ("step=100-val_loss=0.50.ckpt", "step=200-val_loss=nan.ckpt"),
        ("step=100-kappa=0.5.ckpt", "step=200-kappa=0.7.ckpt"),
        ("weights.100-0.32.h5", "weights.200-0.05.h5"),
        ("loss2.5_step100.pt", "loss1.25_step200.pt"),
        ("ep0-ba100-rank0.pt", "ep1-ba200-rank0.pt"),
        ("checkpoint_1_100.pt", "checkpoint_2_200.pt"),
        ("2026-03-01_11-07-30-backup-100-0-100", "2026-03-01_12-07-30-backup-200-1-50"),
        ("epoch_1/step_100", "epoch_2/step_200"),
        ("lr3e-4_step100.pt", "lr3e-4_step200.pt"),
        ("step100-a1b2c3d4.pt", "step200-718fc913.pt"),
        ("model_e1_s100.pt", "model_e2_s200.pt"),
        ("step100-tokens4B", "step200-tokens8B"),
    ],
)
def test_what_moves_with_the_step_is_of_one_series(first, second):
    assert series_of(first, 100) == series_of(second, 200)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *[("seed1337", "seed2024"), ("lr3e-4", "lr1e-4"), ("bs64", "bs32"), ("lr0.001", "lr0.0001")],
        *[("wd0.1", "wd0.01"), ("kl0.05", "kl0.02"), ("r8", "r16"), ("layers_2", "layers_4"), ("1.3b", "7b")],
        *[("grad_acc4", "grad_acc8"), ("gradacc16", "gradacc32")],
        *[("fold=0", "fold=1"), ("warmup_steps10", "warmup_steps20"), ("epochs3", "epochs5"), ("top5", "top10")],
    ],
)
@pytest.mark.parametrize("form", ["{}_step{}.pt", "step{1}_{0}", "{}/checkpoint-{}"])
def test_a_setting_tells_two_series_apart(one, other, form):
    assert series_of(form.format(one, 100), 100) != series_of(form.format(other, 200), 200)


def test_a_number_that_is_not_the_step_stays():
    assert series_of("customer_101", 500) == "customer_101"
    assert series_of("model_3_1500.pt", 1500, epoch=3) == "model_#_#.pt"


class History:
    """Saves that are each found, placed and judged before the next."""

    def __init__(self):
        self.entries = []

    def save(self, step, source="a", *, site=None, holds=None, series="c#", status="intact", **fields):
        now = next(_clock)
        facts = {"name": series.replace("#", str(step)), "folder": f"f{now}", "digest": f"{now:064x}", "bytes": 1}
        facts |= {"saved_at": now, "found_at": now + 0.5, "order": Order(0, 0, now), "counts": step and "steps"}
        facts |= {"sources": [source], "sites": [site or source], "series": series, "status": status, "files": 1}
        claims = Claims({holds.digest: None} if holds else {})
        self.entries += place(self.entries, [Entry(step=step, **facts | fields)], claims)
        return self.entries[-1]

    def kept(self, **rules):
        return sorted(d.entry.name for d in retention.plan(self.entries, Rules(**rules)) if d.keep)


@pytest.fixture
def run():
    history = History()
    for step in (10, 20, 30):
        history.save(step)
    return history


def test_another_source_begins_a_line_whatever_its_steps(run):
    for step in (40, 50, 60):
        run.save(step, "b")
    assert run.kept(keep=2) == ["c20", "c30", "c50", "c60"]


def test_a_source_that_took_over_goes_on(run):
    run.save(40, "b", holds=run.entries[-1])
    run.save(50, "b")
    assert run.kept(keep=2) == ["c40", "c50"]


def test_two_sources_that_go_on_from_one_save_have_forked(run):
    moved = run.save(40, "b", holds=run.entries[-1])
    assert run.save(45).line != moved.line == run.save(50, "b").line


def test_taking_over_an_old_save_is_a_fork_even_at_a_higher_step(run):
    assert run.save(99, "b", holds=run.entries[0]).line != run.entries[0].line


@pytest.mark.parametrize(("status", "count"), [("rejected", 1), ("suspect", 1), ("pending", 2), ("intact", 2)])
def test_going_back_is_a_new_line_only_past_what_may_be_good(run, status, count):
    run.save(40, status=status)
    assert run.save(35).order.generation == 1
    assert len(lines.by_line(run.entries)) == count


@pytest.mark.parametrize("source", ["a", "made anew"])
def test_a_line_that_has_ended_keeps_its_newest_and_its_milestones(run, source):
    run.save(5, source, site="a", status="pending")
    assert run.kept(keep=2, keep_steps=[10]) == ["c10", "c20", "c30", "c5"]
    for step in (15, 25, 35):
        run.save(step, source, site="a")
    assert run.kept(keep=2, keep_steps=[10]) == ["c10", "c25", "c30", "c35"]


def test_a_backlog_after_a_restart_is_all_of_the_new_line(run):
    backlog = [History().save(step, found_at=10**6) for step in (5, 500)]
    assert len({save.line for save in place(run.entries, backlog, Claims())} - {run.entries[0].line}) == 1


def test_a_final_model_takes_no_place_and_hides_no_rollback(run):
    best = run.save(40, weights_id="w", metrics={"loss": 1.0})
    run.save(50)
    run.save(60)
    final = run.save(None, series=".", weights_id="w")
    assert (final.line, final.step, final.metrics) == (best.line, 40, best.metrics)
    assert run.kept(keep=2) == [".", "c50", "c60"]
    assert run.save(55).line != best.line


def test_a_history_that_begins_otherwise_is_another_run_at_any_step():
    run = History()
    first = run.save(10, run_id="one")
    assert run.save(50, run_id="two").line != first.line == run.save(20, run_id="one").line


def test_a_tag_is_the_runs_only_once_two_saves_have_shared_it():
    changing, steady = History(), History()
    assert len({changing.save(step, tag=f"at {step}").line for step in (1, 2, 3)}) == 1
    first, _ = (steady.save(step, tag="job 1") for step in (1, 2))
    assert steady.save(3, tag="job 2").line != first.line == steady.save(4, tag="job 1").line


def test_other_weights_at_a_stored_step_fork_the_line_whatever_their_times():
    run = History()
    stored = [run.save(step, weights_id=f"first {step}") for step in (10, 20)]
    times = {10: 0.1, 20: 0.2, 30: stored[-1].saved_at + 0.1}
    copied = [History().save(step, weights_id=f"second {step}", saved_at=time) for step, time in times.items()]
    assert len({save.line for save in place(stored, copied, Claims())} - {stored[0].line}) == 1
    assert stored[0].line not in {save.line for save in place(stored, copied, Claims())}
