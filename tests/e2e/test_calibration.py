"""A few of the really trained runs that `make calibrate` counts, each pushed save by save with --keep 2."""

import pytest

from benchmarks.calibration import measure
from benchmarks.training import changes, healthy, kit, ordinary, ruined  # noqa: F401 (they register their cases)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["noisy_lora", "classifier_that_overfits", "some_saves_have_more_files", "moco"])
def test_a_steady_run_keeps_exactly_two_in_silence(hub, out, name):
    found = measure(kit.HEALTHY[name], out)
    assert (found["letters"].strip("."), len(found["stored"])) == ("", 2)


@pytest.mark.parametrize("name", ["relora_save_at_merge", "new_head_same_shape", "reshard_replicas"])
def test_a_change_of_regime_sets_no_job_back(hub, out, name):
    assert not measure(kit.HEALTHY[name], out)["is_set_back"]


@pytest.mark.parametrize(
    "name", ["evaluation_near_chance", "labels_go_bad_slowly", "restarted_optimizer", "restarted_scheduler"]
)
def test_a_ruined_run_keeps_its_last_healthy_checkpoint(hub, out, name):
    found = measure(kit.RUINED[name], out)
    assert found["has_a_fallback"] and not found["is_lost"]
