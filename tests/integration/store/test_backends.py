"""The contract of a backend. A repo's paths change only by commits, so what writes goes through the journal."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import places
import pytest

from ckptsync import config
from ckptsync.model.ledger import Written
from ckptsync.model.manifest import Payload, carried
from ckptsync.run import Run
from ckptsync.store.failures import Missing
from ckptsync.store.journal import Change
from ckptsync.store.transfers import Control, Wanted

pytestmark = pytest.mark.anywhere

FILES = {"empty": b"", "a b/é #1?%41+&.txt": b"text", "a b/deep/er/w.bin": b"\0" + os.urandom(18_000_000)}
CONTROL = Control(threading.Event())


def opened(dest):
    (run := Run(config.settings(dest=dest))).refresh()
    run.backend.create(public=False)
    return run


def store(run, tmp_path, files, folder="f"):
    """Returns the payloads by their paths."""
    for number, data in enumerate(files.values()):
        (tmp_path / str(number)).write_bytes(data)
    local = {name: tmp_path / str(number) for number, name in enumerate(files)}
    sent = run.backend.upload(local, folder, CONTROL)
    put = {f"{folder}/{name}": carried(local[name], payload) for name, payload in sent.items()}
    run.journal.update(lambda ledger: Change("Put", ledger, put), lambda _: None)
    return {f"{folder}/{name}": payload for name, payload in sent.items()}


def hashes(run, wanted):
    found = {}
    run.backend.download("", wanted, found.__setitem__, CONTROL)
    return {path: sha256 for path, sha256 in found.items() if sha256}


def test_what_is_stored_is_listed_read_fetched_and_removed(dest, tmp_path):
    payloads = store(run := opened(dest), tmp_path, FILES)
    expected = {f"f/{name}": hashlib.sha256(data).hexdigest() for name, data in FILES.items()}
    assert {path: payload.sha256 for path, payload in payloads.items()} == expected
    store(run, tmp_path, {"other": b"\0beside"}, folder="f-2")

    listing = run.backend.list("f")
    assert {path: file.bytes for path, file in listing.items()} == {f"f/{n}": len(data) for n, data in FILES.items()}
    found = run.backend.stat([*payloads, "f/a b", "f/none", "f/empty/below"])
    assert found.keys() == payloads.keys() and all(found[path].id == listing[path].id for path in payloads)
    assert all(listing[path].compare(payload) for path, payload in payloads.items())
    assert run.backend.list("none") == {} and run.backend.read("f/a b/é #1?%41+&.txt", 100) == b"text"
    assert len(run.backend.read("f/a b/deep/er/w.bin", 10)) > 10
    with pytest.raises(Missing):
        run.backend.read("f/none", 100)
    assert hashes(run, {path: Wanted(payload) for path, payload in payloads.items()}) == expected

    (begun := tmp_path / "begun").write_bytes(FILES["a b/deep/er/w.bin"][:9_000_001])
    hashes(run, {"f/a b/deep/er/w.bin": Wanted(payloads["f/a b/deep/er/w.bin"], to=begun)})
    assert begun.read_bytes() == FILES["a b/deep/er/w.bin"]

    run.journal.update(lambda ledger: Change("Remove", ledger, remove=payloads | {"f/none": None}), lambda _: None)
    assert run.backend.list("f") == {} and [*run.backend.list("f-2")] == ["f-2/other"]
    assert hashes(run, {"f/a b/deep/er/w.bin": Wanted(Payload(bytes=18_000_001, sha256="0" * 64))}) == {}


def test_another_file_of_the_same_size_is_never_taken_for_ours_and_our_own_bytes_always_are(dest, tmp_path):
    ours, other = (b"\0" + os.urandom(50_000) for _ in range(2))
    payloads = store(run := opened(dest), tmp_path, {"w.bin": ours})
    places.write(dest, run.dest.path("f/w.bin"), other)
    assert run.backend.stat(payloads)["f/w.bin"].compare(payloads["f/w.bin"]) is not True
    assert run.store.lacking(payloads) == {"f/w.bin"}
    run.journal.update(lambda ledger: Change("Remove", ledger, remove=payloads), lambda _: None)
    assert [*run.backend.list("f")] == ["f/w.bin"]
    places.write(dest, run.dest.path("f/w.bin"), ours)
    assert run.store.lacking(payloads) == set()


def test_writers_that_do_not_see_each_other_lose_nothing(dest, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "30")
    opened(dest)

    def write(name):
        def edit(ledger):
            mine = {name: Written(bytes=0, sha256="0" * 64, written_at=1)}
            return None if name in ledger.attached else Change("Note", ledger.replace(attached=ledger.attached | mine))

        opened(dest).journal.update(edit, lambda _: None, tidy=True)

    names = [f"writer-{number}" for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, names))
    assert opened(dest).ledger.attached.keys() == set(names)
