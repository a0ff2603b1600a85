"""Which of its unsent checkpoints one node of several sends. It is pure, and takes part in the plan."""

from collections.abc import Mapping, Sequence

from ckptsync.config.values import Node
from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Outcome, Upload
from ckptsync.engine.plan import Choice, kept_if_all_goes_well
from ckptsync.engine.situation import Situation
from ckptsync.model import retention
from ckptsync.model.entry import Entry
from ckptsync.multinode import scores
from ckptsync.multinode.parts import is_namesake, part_id


def choose(situation: Situation, unsent: Sequence[Entry], node: Node) -> Choice:
    """What the rules want, and what other nodes have begun: nodes of different speeds must finish the same ones."""
    ledger = situation.ledger
    scored, may_be_best = _with_metrics(situation, unsent)
    parts = {e.folder: sum(is_namesake(part, e) for part in ledger.parts.values()) for e in unsent}
    about_to_join = {key for key, count in parts.items() if count and situation.local[key].has_job}
    hoped = (e.replace(status="intact") if e.folder in about_to_join else e for e in scored)
    still_needed = retention.kept([*ledger.listed(), *hoped], ledger.rules)
    wanted = kept_if_all_goes_well(situation, scored) | may_be_best
    sent = wanted | {key for key in still_needed & parts.keys() if parts[key]}
    open_ones = [e for e in unsent if not _is_closed(e.folder, situation, node)]
    by_urgency = sorted(open_ones, key=lambda e: (-parts[e.folder], e.folder not in wanted))
    needed = retention.kept([*ledger.listed(), *scored], ledger.rules)
    return Choice(
        uploads=[Upload(e.folder, e) for e in by_urgency if e.folder in sent],
        spare={e.folder for e in open_ones if e.folder in needed - sent},
        delivered={e.folder for e in unsent if _is_delivered(e.folder, situation, node)},
    )


def recognised(situation: Situation) -> Mapping[str, Match]:
    """Leaves out the pieces of a step that was saved again, in which this node's bytes came out the same as before."""

    def is_part_of_a_new_save(key: str, match: Match) -> bool:
        found = situation.snapshot.found.get(key)
        if not found or match.relation != "piece" or key in match.entry.stat_hashes:
            return False
        others_have_begun = any(part.name == found.name for part in situation.ledger.parts.values())
        return found.saved_at > match.entry.horizon and (situation.is_named or others_have_begun)

    return {key: match for key, match in situation.matches.items() if not is_part_of_a_new_save(key, match)}


def _with_metrics(situation: Situation, unsent: Sequence[Entry]) -> tuple[Sequence[Entry], set[str]]:
    """Returns them with the metric that another node knows, and the stat hashes of those that nobody has scored."""
    ledger = situation.ledger
    if not ledger.rules.keep_best or any(ledger.rules.metric in entry.metrics for entry in unsent):
        return unsent, set()

    def scored(entry: Entry) -> Entry | None:
        tombstone = situation.stored_as.get(entry.folder)
        return entry.replace(metrics=tombstone.metrics) if tombstone else scores.with_metric(entry, ledger)

    known = {entry.folder: scored(entry) for entry in unsent}
    return [known[entry.folder] or entry for entry in unsent], {key for key, entry in known.items() if not entry}


def _is_closed(key: str, situation: Situation, node: Node) -> bool:
    """Whether all of it is stored, or its part was given up on. One that is pushed by name gets another chance."""
    everything, share = (part_id(key, node, sent_all=sent_all) for sent_all in (True, False))
    ledger = situation.ledger
    if everything in ledger.parts or share in ledger.parts:
        return everything in ledger.parts
    was_given_up = everything in ledger.closed_parts or share in ledger.closed_parts
    return was_given_up and not (key in situation.stored_as or situation.is_named)


def _is_delivered(key: str, situation: Situation, node: Node) -> bool:
    """A share is enough only once a job has looked whether the node must send the rest."""
    retry, parts = situation.retries.get(key), situation.ledger.parts
    share_is_enough = retry is not None and retry.outcome is Outcome.FINISHED
    return part_id(key, node, sent_all=True) in parts or (
        share_is_enough and part_id(key, node, sent_all=False) in parts
    )
