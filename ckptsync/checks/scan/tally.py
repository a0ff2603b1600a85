"""Turns what was found in each tensor into the scan's outcome and its summary."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from ckptsync.checks.scan.floats import FLOATS
from ckptsync.checks.scan.scanned import WORDS, ScannedTensor, broken_moments, figures_of_moments, storable
from ckptsync.formats import dcp, json_file
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.roles import MODEL_ROLES, TensorRole, role_of, second_guess, weights_likeness
from ckptsync.model.comparison import OPTIMIZER_STEP
from ckptsync.model.summary import Row, Summary, Values, by_pattern, summarise
from ckptsync.model.verdict import FileCounts, Piece, Scan, Unnamed

_WHOLE_MODEL = re.compile(r"(.*/)?(diffusion_)?(pytorch_)?model\.(safetensors|bin)")
_MODEL_OR_ADAPTER = re.compile(rf"{_WHOLE_MODEL.pattern}|(.*/)?adapter_model\.(safetensors|bin)")
_SHARDED_STATE = ("_states.pt", dcp.SHARD_SUFFIX)
"""DeepSpeed and FSDP keep the weights here, and may leave only placeholders in the model's own file."""
_MOST_PIECES = 4_000
"""Of a node's DCP pieces, how many go into its part for the summary."""


class Tally:
    """Collects the findings of one checkpoint, or of one node's part of it."""

    def __init__(self) -> None:
        self.entries: list[ScannedTensor] = []
        self.unnamed: list[Unnamed] = []
        self.pieces: list[Piece] = []
        self.unread: dict[str, str] = {}
        """By file, why not."""
        self.garbled: list[str] = []
        self.without_tensors: list[str] = []
        self.has_optimizer = False
        self.figures: dict[str, float] = {}
        self.counted: set[str] = set()
        """The kinds of file that have been searched for counters."""
        self.counts: dict[str, FileCounts] = {}
        """What other nodes found."""
        self.named_in_shards: dict[str, set[str]] = {}
        """By DCP shard, the tensors that it holds under their own names."""
        self._named_pieces: list[ScannedTensor] = []
        self._named: set[tuple[str, int]] = set()
        self._broken_index: str | None = None

    def name_pieces(self, metadata: File, name: str) -> None:
        """Gives names to what was found in DCP shards, all of which must have been scanned by now."""
        try:
            items = dcp.items(metadata)
        except Unsupported:
            self.unread[name] = "it is past the limits, or DCP did not write it"
            return
        found = {(mark.file, mark.offset): mark.found for mark in self.unnamed}
        measured = {(piece.file, piece.offset): (piece.shape, piece.values) for piece in self.pieces}
        for item in items:
            place = str(PurePosixPath(name).parent / item.shard), item.offset
            role, (shape, values) = (
                role_of(place[0], item.name, item.shape),
                measured.get(place, (item.shape, Values())),
            )
            self._named.add(place)
            self.has_optimizer |= role is TensorRole.OPTIMIZER
            if item.is_named and item.name not in self.named_in_shards.get(place[0], [item.name]):
                self._broken_index = f"{name} names tensor {item.name}, which {place[0]} lacks"
            if item.dtype and not item.is_named:
                piece = ScannedTensor(place[0], item.name, role, item.dtype, shape, found.get(place, "finite"), values)
                self._named_pieces.append(piece)

    def check_index(self, index: File, name: str) -> None:
        """Looks for what a sharded model's index names. Of a shard on another node, only the count is known."""
        match json_file.parse(index):
            case {"weight_map": dict(shards)}:
                places = {tensor: str(PurePosixPath(name).parent / str(shard)) for tensor, shard in shards.items()}
            case _:
                return
        here = {*self.without_tensors, *(entry.file for entry in self.entries)}
        shards_here = here.intersection(places.values())
        present = {entry.name for entry in self.entries if entry.file in shards_here}
        lacking = [
            f"tensor {tensor}, which {shard} lacks"
            for tensor, shard in places.items()
            if shard in here and tensor not in present
        ]
        for shard, count in Counter(places.values()).items():
            if shard in self.counts and self.counts[shard].tensors < count:
                lacking.append(f"{count} tensors in {shard}, which has {self.counts[shard].tensors}")
        self._broken_index = self._broken_index or next((f"{name} names {what}" for what in lacking), None)

    def as_part(self) -> Scan:
        entries = _with_final_roles(self.entries, self.unread, has_weights=True)
        # DCP tensors are left for `merge` to count and to test for zeros, since it alone sees all their pieces.
        pieces = self._judge(self._named_pieces).replace(tensors=0, weights=0)
        return _combine([self._judge(entries), pieces]).replace(
            unnamed=tuple(self.unnamed),
            pieces=tuple(self.pieces[:_MOST_PIECES]),
            files=self._by_file(entries),
            summary=summarise(
                _rows(entries), facts=Summary(garbled=tuple(map(storable, self.garbled)), figures=self.figures)
            ),
        )

    def as_checkpoint(self, parts: Sequence[Scan] = ()) -> Scan:
        entries = _with_final_roles(
            self.entries + self._named_pieces, self.unread, has_weights=any(part.weights for part in parts)
        )
        scan = _combine([*parts, self._judge(entries)])
        for mark in self.unnamed:
            if mark.found != "zero" and (mark.file, mark.offset) not in self._named:
                # It may be in the weights or be harmless, so the checkpoint is neither rejected nor vouched for.
                doubt = storable(f"a tensor in {mark.file} that no metadata names holds {WORDS[mark.found]}")
                scan = _combine([scan, Scan(outcome="passed", bad_state=doubt, unread=(mark.file,), unread_why=doubt)])
        if scan.outcome != "passed":
            return scan
        files = self.counts | self._by_file(entries)
        hollow = next((file.hollow for _, file in sorted(files.items()) if file.hollow), None)
        has_sharded_weights = any(file.weight_elements for name, file in files.items() if name.endswith(_SHARDED_STATE))
        if hollow and not has_sharded_weights:
            return scan.replace(outcome="failed", reason=hollow)
        for file in sorted({entry.file for entry in entries if _WHOLE_MODEL.fullmatch(entry.file)}):
            if _all_zero(entry for entry in entries if entry.file == file):
                return scan.replace(outcome="failed", reason=storable(f"all weights in {file} are zero"), all_zero=True)
        if scan.all_zero:
            return scan.replace(outcome="failed", reason="all weights are zero")
        return self._summarised(scan.replace(hollow=hollow), entries, parts, files)

    def _summarised(
        self, scan: Scan, entries: list[ScannedTensor], parts: Sequence[Scan], files: dict[str, FileCounts]
    ) -> Scan:
        has_weights = scan.weights > 0 and (not files or any(file.weight_elements for file in files.values()))
        garbled = [*self.garbled, *(() if has_weights else (name for name, file in files.items() if not file.elements))]
        if not has_weights:
            # Another format may keep its weights in what is no tensor, and DeepSpeed in files that were left out.
            empty = [name for name, file in files.items() if not file.elements and not name.endswith(_SHARDED_STATE)]
            empty = [name for name in empty if files[name].weights or name.endswith(".safetensors")]
            if empty and not scan.unread:
                return scan.replace(outcome="failed", reason=storable(f"{empty[0]} holds no weights"))
            scan = scan.replace(
                outcome="unread", reason=scan.unread_why or "none of its files holds weights in a known format"
            )
        # A part that format 1 stored has no summary, and one of the other parts alone would seem to lack tensors.
        if not all(part.summary for part in parts):
            return scan
        elements = [
            (storable(name), file.elements)
            for name, file in files.items()
            if file.elements and not name.endswith(dcp.SHARD_SUFFIX)
        ]
        summaries: list[Summary] = [part.summary for part in parts if part.summary]
        facts = Summary(
            files=by_pattern(elements),
            garbled=tuple(map(storable, garbled)),
            figures=self.figures | figures_of_moments(entries),
            bad_state=scan.bad_state,
            is_partial=bool(scan.unread),
        )
        return scan.replace(summary=summarise(_rows(entries), summaries, facts))

    def _by_file(self, entries: Sequence[ScannedTensor]) -> dict[str, FileCounts]:
        by_file: dict[str, list[ScannedTensor]] = {name: [] for name in self.without_tensors}
        for entry in entries:
            by_file.setdefault(entry.file, []).append(entry)
        return {name: _file_counts(name, inside) for name, inside in by_file.items()}

    def _judge(self, entries: list[ScannedTensor]) -> Scan:
        weights = [entry for entry in entries if entry.role in MODEL_ROLES]
        state = [entry for entry in entries if entry.role in (TensorRole.OPTIMIZER, TensorRole.AVERAGE)]
        reason = _first_damage(weights) or (self._broken_index and storable(self._broken_index))
        return Scan(
            outcome="failed" if reason else "passed",
            reason=reason,
            tensors=_count(entries),
            weights=_count(weights),
            all_zero=_all_zero(weights),
            has_optimizer=self.has_optimizer or any(entry.role is TensorRole.OPTIMIZER for entry in entries),
            bad_state=_first_damage(state) or broken_moments(entries, self.figures.get(OPTIMIZER_STEP, 0)),
            unread=tuple(self.unread),
            unread_why=next((storable(f"{name} was not read, as {why}") for name, why in self.unread.items()), None),
        )


def merge(parts: Sequence[Scan], folder: Path) -> Scan:
    """The outcome for a checkpoint whose parts were scanned apart. The folder holds its DCP metadata and indexes."""
    tally, parts = Tally(), list(_counted_once(parts))
    for part in parts:
        tally.unnamed += part.unnamed
        tally.pieces += part.pieces
        tally.counts |= part.files or {}
    for path in sorted(path for path in folder.rglob("*") if is_needed_for_merge(path.name)):
        name = path.relative_to(folder).as_posix()
        try:
            with File(path) as file:
                (tally.check_index if name.endswith(".json") else tally.name_pieces)(file, name)
        except Unsupported:
            continue
        except (Torn, OSError) as error:
            return _combine([*parts, unreadable(name, error)])
    return tally.as_checkpoint(parts)


def is_needed_for_merge(path: str) -> bool:
    """Whether the file says something about tensors that may be on other nodes."""
    return bool(dcp.METADATA.fullmatch(path.rpartition("/")[2])) or path.endswith(".index.json")


def unreadable(name: str, error: Torn | OSError) -> Scan:
    if isinstance(error, Torn):
        return Scan(outcome="failed", reason=storable(f"{name} {error}"))
    return Scan(outcome="skipped", reason=storable(f"the tensor scan could not read {name}: {error.strerror}"))


def _with_final_roles(entries: list[ScannedTensor], unread: Iterable[str], *, has_weights: bool) -> list[ScannedTensor]:
    """Some roles depend on what else the checkpoint holds. `has_weights` means that other nodes may have those."""

    def likeness(entry: ScannedTensor) -> int:
        if not entry.may_be_data:
            return 2
        # An empty array is a ruined model only in a file that is named as one.
        return weights_likeness(entry.file) or -(not entry.elements)

    # Arrays that may be data are the weights only if nothing is likelier to be.
    likeliest = max(
        [
            0,
            *(likeness(e) for e in entries if e.role is TensorRole.WEIGHT),
            *(2 * bool(weights_likeness(name)) for name in unread),
        ]
    )
    entries = [
        e._replace(role=TensorRole.OTHER) if e.role in MODEL_ROLES and likeness(e) < likeliest else e for e in entries
    ]
    if has_weights or any(entry.role in MODEL_ROLES for entry in entries):
        return entries
    return [entry._replace(role=second_guess(entry.role, entry.name)) for entry in entries]


def _rows(entries: Sequence[ScannedTensor]) -> Iterator[Row]:
    rows = [entry.row for entry in entries if entry.role in (*MODEL_ROLES, TensorRole.AVERAGE) and entry.elements]
    trained = {entry.shape for entry in entries if entry.role is TensorRole.OPTIMIZER and len(entry.shape) > 1}
    # A sharded or factored optimizer's shapes say nothing.
    is_telling = trained and trained <= {row.shape for row in rows}
    return (row._replace(has_no_state=bool(is_telling) and row.shape not in trained) for row in rows)


def _file_counts(name: str, entries: Sequence[ScannedTensor]) -> FileCounts:
    weights = [entry for entry in entries if entry.role in MODEL_ROLES]
    hollow = None
    # Other files may be one rank's, which rightly has none of a tensor.
    if _MODEL_OR_ADAPTER.fullmatch(name) or re.search(r"-\d+-of-\d+\.(safetensors|bin)$", name):
        empty = [e.name for e in weights if e.shape == (0,) and e.dtype in FLOATS and e.name.endswith("weight")]
        if empty:
            hollow = storable(f"tensor {empty[0]} in {name} has length zero")
        elif not entries and _MODEL_OR_ADAPTER.fullmatch(name):
            hollow = storable(f"{name} holds no tensors")
    return FileCounts(
        tensors=len(entries),
        weights=len(weights),
        elements=sum(entry.elements for entry in entries if entry.role is not TensorRole.OTHER),
        weight_elements=sum(entry.elements for entry in weights),
        hollow=hollow,
    )


def _counted_once(parts: Iterable[Scan]) -> Iterator[Scan]:
    seen: set[str] = set()
    for part in parts:
        repeats = [counts for file, counts in (part.files or {}).items() if file in seen]
        seen.update(part.files or ())
        yield part.replace(
            tensors=part.tensors - sum(counts.tensors for counts in repeats),
            weights=part.weights - sum(counts.weights for counts in repeats),
        )


def _combine(scans: Sequence[Scan]) -> Scan:
    worst = min(scans, key=lambda scan: ("failed", "skipped", "passed").index(scan.outcome))
    weights = sum(scan.weights for scan in scans)
    return Scan(
        outcome=worst.outcome,
        reason=worst.reason,
        tensors=sum(scan.tensors for scan in scans),
        weights=weights,
        all_zero=weights > 0 and all(scan.all_zero for scan in scans if scan.weights),
        has_optimizer=any(scan.has_optimizer for scan in scans),
        bad_state=next((scan.bad_state for scan in scans if scan.bad_state), None),
        unread=tuple(sorted({name for scan in scans for name in scan.unread})),
        unread_why=next((scan.unread_why for scan in scans if scan.unread_why), None),
    )


def _first_damage(entries: list[ScannedTensor]) -> str | None:
    damaged = [entry for entry in entries if entry.damage]
    if not damaged:
        return None
    count = _count(damaged)
    return damaged[0].damage if count == 1 else f"{damaged[0].damage} ({count} tensors are not finite)"


def _all_zero(entries: Iterable[ScannedTensor]) -> bool:
    return {entry.found for entry in entries if entry.telling and entry.role is TensorRole.WEIGHT} == {"zero"}


def _count(entries: list[ScannedTensor]) -> int:
    """The pieces of a DCP tensor count once."""
    pieces = [entry for entry in entries if entry.file.endswith(dcp.SHARD_SUFFIX)]
    return len(entries) - len(pieces) + len({(piece.file.rpartition("/")[0], piece.name) for piece in pieces})
