"""What one node of two sends."""

import functools

from ckptsync.config.values import Node
from ckptsync.engine.jobs import Outcome, RetryState
from ckptsync.engine.lifecycle import State
from ckptsync.engine.plan import plan
from ckptsync.model.ledger import Ledger
from ckptsync.model.part import Part
from ckptsync.multinode import publisher
from ckptsync.multinode.parts import part_id
from ckptsync.multinode.pipeline import nodes_ahead
from unit.engine.world import local, situation, steps

NODE = Node(1, 2)
BACKLOG = [local(step) for step in (1, 2, 3)]


def part(step, rank, *, sent_all=True):
    times = dict.fromkeys(("stored_at", "began_at", "ended_at"), step)
    id = part_id(f"c{step}", Node(rank, 2), sent_all=sent_all)
    return Part(**local(step).save.save_fields(), **times, id=id, node=rank, nodes=2, stat_hash="v", sent_all=sent_all)


def planned(on_disk, parts, closed=(), **fields):
    ledger = Ledger(parts={p.id: p for p in parts}, closed_parts={p.id: 9 for p in closed})
    state = situation(on_disk, ledger=ledger, rules={"keep": 1}, **fields)
    return plan(state, functools.partial(publisher.choose, node=NODE))


def test_what_another_node_has_begun_goes_first():
    assert steps(planned(BACKLOG, []).uploads) == [3]
    assert steps(planned(BACKLOG, [part(1, 0)]).uploads) == [1, 3]


def test_a_begun_one_is_left_while_a_newer_one_is_about_to_be_joined():
    on_disk = [local(1), local(3, State.UPLOADED)]
    assert steps(planned(on_disk, [part(1, 0), part(3, 0)]).uploads) == [3]


def test_a_stored_part_and_one_that_was_given_up_on_are_not_sent_again():
    stored, given_up = planned(BACKLOG, [part(3, 1)]), planned(BACKLOG, [], closed=[part(3, 1)])
    assert (stored.uploads, stored.delivered, given_up.uploads, given_up.delivered) == ([], {"c3"}, [], set())


def test_a_share_is_enough_only_once_a_job_has_found_that_it_is():
    share = [part(3, 1, sent_all=False)]
    assert (steps(planned(BACKLOG, share).uploads), planned(BACKLOG, share).delivered) == ([3], set())
    assert planned(BACKLOG, share, retries={"c3": RetryState("c3", Outcome.FINISHED)}).delivered == {"c3"}


def test_nodes_commit_in_order_and_one_that_missed_its_turn_goes_last():
    assert [nodes_ahead(node, 4, []) for node in range(4)] == [0, 1, 2, 3]
    assert [nodes_ahead(node, 4, [1]) for node in (2, 3, 0)] == [0, 1, 2]
    assert nodes_ahead(0, 4, [1, 2, 3]) == nodes_ahead(2, 4, [0, 1, 3]) == 0
