"""Which folders a sweep matches, and where each goes."""

import pytest

from ckptsync import config
from ckptsync.config import sweeps
from ckptsync.model.destination import Destination


def runs(root, source, dest, **settings):
    expanded = sweeps.expanded([config.settings(source=root / source, dest=dest, **settings)])
    return {str(run.source.relative_to(root)): str(run.dest) for run in expanded}


def test_the_name_is_what_the_wildcards_match(tmp_path):
    for folder in ("[old]/lr1/seed1/ckpts", "[old]/lr1/seed2", "[old]/.hidden/seed1/ckpts", "[old]/wandb/seed1/ckpts"):
        (tmp_path / folder).mkdir(parents=True)
    matched = runs(tmp_path, "[old]/*/seed?/ckpts", "me/a/{name}/x", exclude="wandb")
    assert matched == {"[old]/lr1/seed1/ckpts": "hf://me/a/lr1/seed1/x"}
    assert runs(tmp_path, "[old]/lr1", "me/a-{name}") == {"[old]/lr1": "hf://me/a-lr1"}


@pytest.mark.parametrize("template", ["me/{name}", "me/sweep-{name}.v1", "hf://buckets/me/store/{name}"])
def test_each_folder_gets_a_valid_place_of_its_own(template):
    names = ["lr-1", "lr=1", "lr 1", "lr--1", "a..b", "a.", "-", "é", "x" * 200, "x" * 201, "a\\b", "a\udcff", "{name}"]
    dests = [Destination.parse(template).named([name]) for name in names]
    assert len(set(dests)) == len(names)
    assert all(Destination.parse(str(dest)) == dest and not dest.is_sweep for dest in dests)
    assert all(Destination.parse(template).covers(dest) for dest in dests)
