"""How the parts that several nodes send fit together. Nothing here touches storage.

Only the node with the trainer's state knows a checkpoint's metric, so it tells the others through the ledger's scores.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from ckptsync.checks.forward.worker.protocol import REFERENCE
from ckptsync.config import tuning
from ckptsync.config.values import Node
from ckptsync.errors import BadCheckpoint, UsageError
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import MAY_BE_WEIGHTS, FileRole, Manifest, Payload, Save, role_by_name
from ckptsync.model.part import Part, PartManifest, Score
from ckptsync.model.verdict import Forward
from ckptsync.results import Waiting
from ckptsync.source.discover import names, series
from ckptsync.source.ready.completeness import Incomplete, check_union
from ckptsync.util import text

# How long after one node has finished a save another may begin it. DCP makes its ranks start together.
_GAP, _DCP_GAP = 60, 2

_OF_EACH_NODE = ("stat_hashes", "sources", "sites")
MAX_BACKLOG = 20
"""How many of its other checkpoints a node names in a part."""
S = TypeVar("S", bound=Save)
MAX_SCORES = 1_000


def part_id(stat_hash: str, node: Node, *, sent_all: bool) -> str:
    return f"{stat_hash}-{node.rank}-of-{node.of}{'' if sent_all else '-share'}"


def share(sizes: Mapping[str, int], rank: int, of: int) -> list[str]:
    """Returns one node's files on a shared disk: the largest first, each to the node that has least so far."""
    loads, mine = [0] * of, []
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        node = loads.index(min(loads))
        loads[node] += sizes[name] + 1
        if node == rank:
            mine.append(name)
    return mine


def known_step(save: Save) -> int | None:
    """`None` also where the number in `epoch_3` stands in for a step that only another node can read."""
    number = series.place_of(save.name.rpartition("/")[2]).number
    return None if number and not number.is_step and number.value == save.step else save.step


def is_namesake(a: Save, b: Save) -> bool:
    """Whether they have one name, and do not state different steps."""
    return a.name == b.name and len({known_step(a), known_step(b)} - {None}) < 2


def of_one_save(a: Part, b: Part) -> bool:
    """Whether two nodes' parts were written by the same save, going by their names and times."""
    if a.nodes != b.nodes or not is_namesake(a, b):
        return False
    if a.stat_hash == b.stat_hash:
        return True
    if allowed := tuning.seconds("save_gap"):
        return _gap([a, b]) <= allowed
    skew = tuning.seconds("clock_skew")
    # What began after a node last looked may be a save that has replaced that node's part since.
    seen = all(x.began_at - skew <= max(y.seen_at, y.found_at) for x, y in ((a, b), (b, a)))
    return seen and _gap([a, b]) - skew <= (_DCP_GAP if a.coordinator or b.coordinator else _GAP)


def _gap(parts: Collection[Part]) -> float:
    """How long after the first of them was finished the last was begun."""
    return max(part.began_at for part in parts) - min(part.ended_at for part in parts)


def saves(parts: Iterable[Part]) -> list[dict[int, Part]]:
    """The parts by save, and within each by node."""
    groups: list[dict[int, Part]] = []
    for part in sorted(parts, key=lambda part: (not part.coordinator, -part.ended_at, not part.sent_all, part.id)):
        fitting = (g for g in groups if part.node not in g and all(of_one_save(part, other) for other in g.values()))
        if group := next(fitting, None):
            group[part.node] = part
        else:
            groups.append({part.node: part})
    return groups


def missing_nodes(group: Mapping[int, Part]) -> list[int]:
    return [node for node in range(next(iter(group.values())).nodes) if node not in group]


def awaited_nodes(group: Mapping[int, Part]) -> list[int]:
    """The nodes that have yet to send something. A share counts only among nodes that all see the same files."""
    shared = len({part.stat_hash for part in group.values()}) == 1
    return sorted([*missing_nodes(group), *(node for node, part in group.items() if not (shared or part.sent_all))])


def complete_saves(ledger: Ledger) -> list[list[Part]]:
    """The parts, by node, of each save that waits for no node. The oldest save comes first."""
    groups = (group for group in saves(ledger.parts.values()) if not awaited_nodes(group))
    by_node = [[group[node] for node in sorted(group)] for group in groups]
    return sorted(by_node, key=lambda parts: min(part.saved_at for part in parts))


def waiting(ledger: Ledger) -> list[Waiting]:
    """Each checkpoint that is in parts, and what it waits for."""
    return [
        Waiting(group[min(group)].name, trouble(group, ledger) or f"it waits for {_nodes(missing_nodes(group))}")
        for group in saves(ledger.parts.values())
    ]


def troubles(ledger: Ledger) -> list[Waiting]:
    """The checkpoints that lack a part which may never come."""
    groups = (group for group in saves(ledger.parts.values()) if awaited_nodes(group))
    return [Waiting(group[min(group)].name, reason) for group in groups if (reason := trouble(group, ledger))]


def trouble(group: Mapping[int, Part], ledger: Ledger) -> str | None:
    """Why waiting may not be enough."""
    first, missing = next(iter(group.values())), missing_nodes(group)
    if not (awaited := awaited_nodes(group)):
        return "all its parts are there, and `pull`, `prune` or `push` joins them or says why not"
    if not missing:
        return f"it waits for the rest from {_nodes(awaited)}, whose disk is not shared after all; push there again"
    others = [part for part in ledger.parts.values() if part.node in missing and part.nodes == first.nodes]
    if namesakes := [part for part in others if is_namesake(part, first)]:
        return (
            f"it waits for {_nodes(missing)}, whose part is from another save by its file times (if it is not, "
            f"push again with CKPTSYNC_SAVE_GAP={max(1, math.ceil(_gap([*group.values(), *namesakes])))})"
        )
    if stray := next((part for part in others if of_one_save(first, part.replace(name=first.name))), None):
        return f"it waits for {_nodes(missing)}, whose part is named {stray.name}; give the folders one name"
    return None


def _nodes(numbers: Sequence[int]) -> str:
    return f"node{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def union(parts: Sequence[Part], manifests: Sequence[PartManifest]) -> tuple[dict[str, Payload], dict[str, str]]:
    """Each file once, and where it is staged. Raises `BadCheckpoint` if the parts do not make one."""
    payloads: dict[str, Payload] = {}
    holders: dict[str, Part] = {}
    name = parts[0].name
    clashes: dict[str, int] = {}
    for part, manifest in zip(parts, manifests, strict=True):
        for path, payload in manifest.payloads.items():
            if payloads.setdefault(path, payload).sha256 != payload.sha256:
                clashes.setdefault(path, part.node)
            holders.setdefault(path, part)
    if clashes:
        paths = sorted(clashes)
        named = text.some_of(paths, 5)
        raise BadCheckpoint(
            f"Nodes {holders[paths[0]].node} and {clashes[paths[0]]} have different bytes for {named} in {name}; "
            "give each node's file its own name, or --exclude it on all nodes but one."
        )
    needs = {path: size for manifest in manifests for path, size in manifest.needs.items()}
    facts = {folder: known for manifest in manifests for folder, known in manifest.facts.items()}
    try:
        if not set(roles_in(manifests).values()).intersection(MAY_BE_WEIGHTS):
            raise Incomplete("no node has any weights")
        check_union(name, {path: payload.bytes for path, payload in payloads.items()}, needs, facts)
    except Incomplete as reason:
        raise BadCheckpoint(
            f"The parts of {name} are not a complete checkpoint ({reason}); check N in --node K/N."
        ) from None
    return payloads, {path: f"{part.folder}/{path}" for path, part in holders.items()}


def roles_in(manifests: Sequence[PartManifest]) -> dict[str, FileRole]:
    """Those of all the parts' files."""
    paths = {path for manifest in manifests for path in manifest.payloads}
    by_name = (path for manifest in manifests if manifest.roles is None for path in manifest.payloads)
    roles = {path: role for path in by_name if (role := role_by_name(path, paths))}
    return roles | {path: role for manifest in manifests for path, role in (manifest.roles or {}).items()}


def combined(parts: Sequence[Part]) -> Save:
    """Returns what is known about the checkpoint that the parts make."""
    # The node that knows the step and the metrics has the trainer's state file.
    lead = max(parts, key=lambda part: (known_step(part) is not None, len(part.metrics), -part.node))
    return Save(**lead.save_fields()).replace(
        has_optimizer=any(part.has_optimizer for part in parts),
        file_kinds=dict(sorted(kind for part in parts for kind in (part.file_kinds or {}).items())) or None,
        **{key: tuple(dict.fromkeys(one for part in parts for one in getattr(part, key))) for key in _OF_EACH_NODE},
    )


def with_one_line(ledger: Ledger, joined: Sequence[Part], line: str) -> Ledger:
    """Until a first join, each node has a name of its own for the line. Its other parts take the one that stays."""
    names = {part.line for part in joined}
    return ledger.replace(
        parts={key: p.replace(line=line) if p.line in names else p for key, p in ledger.parts.items()}
    )


def abandoned(ledger: Ledger, finished: Sequence[Part], refused: Collection[str]) -> list[Part]:
    """The parts of earlier saves that were `refused` a join, or wait for a node which has moved on without them."""
    doomed: list[Part] = []
    joined = {part.id for part in finished}
    for group in saves(part for part in ledger.parts.values() if part.id not in joined):
        first = next(iter(group.values()))
        coming = (n < len(finished) and _may_yet_send(finished[n], first.name) for n in awaited_nodes(group))
        if first.saved_at < finished[0].saved_at and (first.id in refused or not all(coming)):
            doomed += group.values()
    return doomed


def _may_yet_send(part: Part, name: str) -> bool:
    """Whether the node that sent this part may still send one of that name."""
    return name in part.backlog or len(part.backlog) >= MAX_BACKLOG


def files_for(manifest: Manifest, node: Node | None) -> dict[str, Payload]:
    """The files that `pull` gives a node: those that it sent, if the checkpoint came in parts."""
    if not (node and manifest.parts):
        return manifest.payloads
    if node.of != len(manifest.parts):
        raise UsageError(f"{manifest.name} came from {len(manifest.parts)} nodes; use that N, or pull it all.")
    return {name: manifest.payloads[name] for name in manifest.parts[node.rank] if name in manifest.payloads}


def forward_pass(parts: Sequence[Part], manifests: Sequence[PartManifest]) -> Forward | None:
    """That of a node which saw all that a pass over the checkpoint would read. Any other proves nothing, either way."""
    paths, roles = {path for manifest in manifests for path in manifest.payloads}, roles_in(manifests)
    passes = [
        manifest.forward
        for part, manifest in zip(parts, manifests, strict=True)
        if manifest.forward
        if not (part.sent_all and any(_may_read(manifest, p, roles.get(p)) for p in paths - manifest.payloads.keys()))
    ]
    return min(passes, key=lambda forward: ("failed", "passed", "skipped").index(forward.outcome), default=None)


def _may_read(manifest: PartManifest, path: str, role: FileRole | None) -> bool:
    if manifest.by_loader:
        return role in MAY_BE_WEIGHTS or (not role and names.could_be_weights(path))
    # `from_pretrained` keeps to the top level and its index, so it needs none of the shards of ZeRO or FSDP below.
    if "/" in path:
        return (path in manifest.needs and not path.endswith(".distcp")) or path.endswith("config.json")
    return role in MAY_BE_WEIGHTS or path.endswith(("config.json", "index.json")) or path == REFERENCE


def with_metric(save: S, ledger: Ledger) -> S | None:
    """Returns a node's part with its checkpoint's metric, or `None` while no node has said what that is."""
    metric = ledger.rules.metric
    if metric in save.metrics:
        return save
    score = ledger.scores.get(save.name)
    if not score or metric not in score.metrics or save.saved_at > score.written_at:
        return None
    return save.replace(metrics=save.metrics | score.metrics)


def with_scores(ledger: Ledger, saves: Sequence[Save], now: float) -> Ledger:
    """Returns the ledger with the metrics of one node's unsent checkpoints, which come most urgent first."""
    metric = ledger.rules.metric
    if not (metric and any(metric in save.metrics for save in saves)):
        return ledger
    joined = {entry.name for entry in ledger.checkpoints.values()}
    scores = {name: score for name, score in ledger.scores.items() if name not in joined}
    for save in reversed(saves):
        scores.pop(save.name, None)
        scores[save.name] = Score(metrics={metric: save.metrics.get(metric)}, order=save.order, written_at=now)
    return ledger.replace(scores=dict([*scores.items()][-MAX_SCORES:]))
