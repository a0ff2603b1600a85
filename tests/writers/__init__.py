"""Saves as lists of steps, so that a test can stop one anywhere.

A step is `(path, what)`: bytes are written there in place, `None` deletes, and the classes below do as they say.
"""

import io
import json
import os
import shutil
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from ckptsync import config
from ckptsync.engine.inventory import Inventory
from ckptsync.engine.lifecycle import Pin
from ckptsync.engine.pins import Pins
from ckptsync.engine.plan import plan
from ckptsync.engine.situation import Situation
from ckptsync.model.ledger import Ledger
from ckptsync.source import times
from ckptsync.source.notes import Notes
from ckptsync.source.ready.readiness import Readiness, Training
from ckptsync.source.scanner import Snapshot, scan
from ckptsync.source.spool import Spool
from ckptsync.util.log import log


@dataclass
class RenamedFrom:
    path: str


@dataclass
class LinkedTo:
    path: str


@dataclass
class Save:
    name: str
    step: int | None
    steps: list
    files: set[str] | None = None
    """What belongs to the checkpoint, if that is not all that its folder holds."""


def weights(seed=0):
    return safetensors.numpy.save({"w": np.random.default_rng(seed).standard_normal(64, dtype=np.float32)})


def pickled(seed=0, **values):
    state = {"w": torch.randn(64, generator=torch.Generator().manual_seed(seed))}
    torch.save({"model": state} | values, buffer := io.BytesIO())
    return buffer.getvalue()


def as_json(**values):
    return json.dumps(values).encode()


def under(folder, steps):
    return [(f"{folder}/{path}", what) for path, what in steps]


def stops(root, steps):
    """Carries the steps out, and yields before each of them and in the middle of each file."""
    for name, what in steps:
        yield f"before {name}"
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(what, RenamedFrom):
            (root / what.path).replace(path)
        elif isinstance(what, LinkedTo):
            path.unlink(missing_ok=True)
            os.link(root / what.path, path)
        elif what is None:
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        else:
            with path.open("wb", buffering=0) as file:
                for piece in (what[: len(what) // 2], what[len(what) // 2 :]):
                    yield f"in {name}"
                    file.write(piece)


def play(root, steps):
    for _ in stops(root, steps):
        pass
    return root


def make(root, *paths):
    """Evidence files, each with contents of its own in the format that its name calls for."""
    for path in paths:
        seed = int.from_bytes(os.urandom(4))
        if path.endswith((".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl")):
            play(root, [(path, pickled(seed))])
        else:
            play(root, [(path, weights(seed) if path.endswith(".safetensors") else as_json(id=str(seed)))])
    return root


def later():
    """Lets more time pass than a copy takes between two files. Birth times cannot be set by hand."""
    time.sleep(times.PAUSE + 0.1)


def tick():
    """Lets the clock of file times move on."""
    time.sleep(0.02)


class Watcher:
    """The engine's view of the disk, with no Hub behind it. A quiet time of 0 stands for a stop that outlasts any."""

    def __init__(self, path, spool=None, daemon=True, **given):
        self.settings = settings = config.settings(dest="me/run", source=path, **{"settle": 0} | given)
        self.spool = Spool((spool or Path(path).parent / "spool") / "run.host", settings.spool_max, settings.min_free)
        self.snapshot, self.training = Snapshot(Path(path)), Training.RUNNING
        self._daemon, self._notes, self._copied = daemon, Notes(log), threading.Semaphore(0)
        pins = Pins(self.spool, self._notes, log, self._copied.release)
        self.inventory = Inventory(Readiness(settings), pins, self._notes, log, daemon=daemon)

    def ready(self):
        """Scans, and returns the checkpoints whose quiet time is over."""
        self.snapshot = scan(self.settings, self.snapshot, time.time())
        self._notes.take_from_a_scan(self.snapshot.notes)
        self.inventory.update(self.snapshot, [], [], self.settings.metric, self.training)
        return [local for local in self.inventory.records().values() if not local.is_held_back]

    def pin(self, expendable=None):
        """Scans, and pins as the plan for an empty run says. `expendable` has the steps to drop from a full spool."""
        self.ready()
        records = self.inventory.records()
        pins = plan(Situation(self.snapshot, Ledger(), records, daemon=self._daemon)).pins
        keys = {local.save.step: key for key, local in records.items()}
        self.inventory.arrange_pins(pins, [keys[step] for step in expendable or ()], self.snapshot, lambda _: None)
        if any(local.pin is Pin.COPYING for local in self.inventory.records().values()):
            assert self._copied.acquire(timeout=60)
            self.pin(expendable)
        return self

    def scan(self):
        return {local.name: local for local in self.ready()}

    def steps(self):
        return {name: local.save.step for name, local in self.scan().items()}

    def files(self):
        return {name: sorted(local.files.stats) for name, local in self.scan().items()}

    def held(self):
        self.ready()
        return {local.name: local.reason for local in self.inventory.records().values() if local.is_held_back}

    def notes(self):
        self.ready()
        return "\n".join(self._notes.all())
