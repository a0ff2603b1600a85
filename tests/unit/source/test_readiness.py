"""How long a complete checkpoint must stay unchanged."""

import pytest

from ckptsync.source.ready.readiness import Training, quiet_time


@pytest.mark.parametrize(
    ("settle", "training", "marked", "lacks_usual_files", "seconds"),
    [
        (None, Training.RUNNING, True, False, 5),
        (None, Training.RUNNING, True, True, 30),
        (None, Training.RUNNING, False, False, 30),
        (60, Training.RUNNING, True, False, 60),
        (60, Training.STOPPING, True, False, 1),
        (60, Training.STOPPING, False, False, 60),
        (60, Training.SUCCEEDED, False, False, 0),
    ],
)
def test_the_quiet_time(settle, training, marked, lacks_usual_files, seconds):
    assert quiet_time(settle, training, marked=marked, lacks_usual_files=lacks_usual_files) == seconds
