"""The summary that a scan leaves of a model's weights, by which the next checkpoint is judged. Its size is bounded."""

import base64
import heapq
import math
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from ckptsync.model.record import Document, fingerprint

MAX_BYTES = 256_000
MAX_HISTORY = 8
MAX_NAME = 200
SAMPLE_UNIT = 31
"""Samples are stored as bytes, in which this stands for one typical deviation."""

_ROOM_FOR_HISTORY = 2_000
_MOST_BUCKETS, _MAX_FILE_PATTERNS, _NAMES_SAMPLED = 512, 40, 64
_WRAPPERS = re.compile(
    r"^((model|module|state_dict|_orig_mod)\.)+|(?<![^.])(_orig_mod|module|_(checkpoint|fsdp)_wrapped_module)\."
)

Kind = Literal["matrix", "vector", "other"]
"""`other` is what is not learned or not measured: buffers, scalars and integers."""


class Values(NamedTuple):
    """What was measured in a tensor. A stretch is a block of elements that lie side by side."""

    rms: float = 0
    peak: float = 0
    zero_share: float = 0
    zeros: int = 0
    """How many elements lie in stretches of exact zeros."""
    faded: int = 0
    """How many lie in stretches that are all but zero, as denormals are."""
    samples: str = ""
    """Values from fixed places, centred and scaled, as signed bytes in base64."""


class Row(NamedTuple):
    """One tensor with all its pieces or, in a folded summary, several tensors."""

    name: str
    """Of the piece with the largest value. `dtype` and `shape` are that piece's too."""
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    pieces: int
    elements: int
    layout: int
    """A checksum of the pieces' names and shapes. Where it is equal, two rows were sampled at the same places."""
    blank: int
    """How many of the pieces are nothing but zeros or faded values."""
    values: Values
    zeros_in: str = ""
    """The piece with the most zeros, if that is not `name`."""

    @classmethod
    def of(cls, name: str, kind: Kind, dtype: str, shape: tuple[int, ...], values: Values) -> Self:
        name, elements = name[-MAX_NAME:], math.prod(shape)
        is_blank = values.zeros + values.faded > 0.99 * elements
        layout = _checksum(f"{plain_name(name)}{shape}")
        return cls(name, kind, dtype[:20], shape[:8], 1, elements, layout, int(is_blank), values)


class Drift(NamedTuple):
    """How much the weights changed from one good checkpoint to the next."""

    steps: int | None
    correlation: float | None
    """Of the median tensor."""
    lowest_correlation: float | None
    scaling: float
    """By what factor the median tensor grew or shrank."""
    peak_growth: float
    """The most that any matrix's largest value grew."""
    gained_zeros: bool
    loss_before: float | None
    probe_growth: float | None = None
    """By what factor its loss on the probe's text grew."""


class Summary(Document):
    """A model's weights in at most `MAX_BYTES`."""

    rows: tuple[Row, ...] = ()
    buckets: int = 0
    """If not 0, the tensors were too many for a row each. They share this many of each kind, by their names' hash."""
    names: tuple[int, ...] = ()
    """The lowest checksums of the tensors' names. They show how many names two models share."""
    files: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """By name with `#` for each number, how many files hold weights or optimizer state, and how many elements."""
    garbled: tuple[str, ...] = ()
    """Files that are named like weights, and in which no tensor was found."""
    history: tuple[Drift, ...] = ()
    """How the run came to this checkpoint, the latest change last."""

    compact: ClassVar[bool] = True

    @property
    def weights_hash(self) -> str:
        """Equal for the same weights, in whatever format and files they are saved."""
        return fingerprint(sorted(row.values for row in self.rows if row.kind != "other"))[:16]

    def by_key(self, buckets: int) -> dict[object, Row]:
        """Returns the rows, by a key that finds the same tensors in another summary with that many buckets."""
        return _merged(self.rows, buckets)


def summarise(
    rows: Iterable[Row],
    parts: Sequence[Summary] = (),
    elements: Iterable[tuple[str, int]] = (),
    garbled: Iterable[str] = (),
) -> Summary:
    """Builds a summary of these rows and those of other nodes' `parts`. `elements` has each file with its count."""
    rows = list(rows)
    checksums = {_checksum(plain_name(row.name)) for row in rows}.union(*(part.names for part in parts))
    rows += [row for part in parts for row in part.rows]
    files: dict[str, tuple[int, int]] = {}
    for file, count in elements:
        before = files.get(file_pattern(file), (0, 0))
        files[file_pattern(file)] = before[0] + 1, before[1] + count
    summary = Summary(
        names=tuple(heapq.nsmallest(_NAMES_SAMPLED, checksums)),
        files=dict(heapq.nlargest(_MAX_FILE_PATTERNS, files.items(), key=lambda item: item[1][1])),
        garbled=tuple(sorted({name[-MAX_NAME:] for name in garbled}.union(*(part.garbled for part in parts)))[:5]),
    )
    buckets = common_buckets(*parts)
    while True:
        rows = list(_merged(rows, buckets).values())
        # No row is shorter than this, and a model may have a hundred thousand.
        if len(rows) * 50 < MAX_BYTES:
            summary = summary.replace(rows=rows, buckets=buckets)
            if len(summary.encode()) + _ROOM_FOR_HISTORY <= MAX_BYTES:
                return summary
        buckets = buckets // 2 or _MOST_BUCKETS


def common_buckets(*summaries: Summary) -> int:
    """The fewest that any of them has. They are powers of two, so the others can be folded to match."""
    return min((summary.buckets for summary in summaries if summary.buckets), default=0)


def shared_names(a: Summary, b: Summary) -> float:
    """Estimates what share of the smaller model's tensor names the other has too."""
    limit = min((max(s.names) for s in (a, b) if len(s.names) == _NAMES_SAMPLED), default=math.inf)
    ours, theirs = ({name for name in summary.names if name <= limit} for summary in (a, b))
    return len(ours & theirs) / (min(len(ours), len(theirs)) or 1)


def plain_name(name: str) -> str:
    """A tensor's name without what torch.compile, DDP, FSDP or a dict around the weights have added."""
    return _WRAPPERS.sub("", name)


def file_pattern(name: str) -> str:
    return re.sub(r"\d+", "#", name[-MAX_NAME:])


def samples_of(row: Row) -> Sequence[int]:
    return array("b", base64.b64decode(row.values.samples))


def rounded(value: float) -> float:
    """To the four digits that are worth storing."""
    return float(f"{min(value, 1e300):.4g}")


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _merged(rows: Iterable[Row], buckets: int) -> dict[object, Row]:
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        name = plain_name(row.name)
        groups[(row.kind, _checksum(name) % buckets) if buckets else name].append(row)
    return {key: group[0] if len(group) == 1 else _merge(group) for key, group in groups.items()}


def _merge(rows: Sequence[Row]) -> Row:
    """The order of the rows makes no difference, and nor does it whether some were merged before."""
    elements = sum(row.elements for row in rows)
    shares = [(row.values, row.elements / (elements or 1)) for row in rows]
    largest = max(rows, key=lambda row: (row.values.peak, row.elements, row.name))
    emptiest = max(rows, key=lambda row: (row.values.zeros + row.values.faded, row.name))
    values = Values(
        rms=rounded(math.hypot(*(values.rms * math.sqrt(share) for values, share in shares))),
        peak=largest.values.peak,
        zero_share=rounded(math.fsum(values.zero_share * share for values, share in shares)),
        zeros=sum(row.values.zeros for row in rows),
        faded=sum(row.values.faded for row in rows),
        samples=_summed_samples(rows),
    )
    zeros_in = emptiest.zeros_in or emptiest.name
    return largest._replace(
        pieces=sum(row.pieces for row in rows),
        elements=elements,
        layout=sum(row.layout for row in rows) % 2**32,
        blank=sum(row.blank for row in rows),
        values=values,
        zeros_in=zeros_in if (values.zeros or values.faded) and zeros_in != largest.name else "",
    )


def _summed_samples(rows: Sequence[Row]) -> str:
    """Two such sums correlate as their terms do on average."""
    terms = ([value * math.sqrt(row.pieces) for value in samples_of(row)] for row in rows)
    sums = [math.fsum(column) for column in zip_longest(*terms, fillvalue=0)]
    if not any(sums):
        return ""
    scale = SAMPLE_UNIT * math.sqrt(len(sums)) / math.hypot(*sums)
    return base64.b64encode(array("b", (max(-127, min(127, round(value * scale))) for value in sums))).decode()
