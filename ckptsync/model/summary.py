"""The summary that a scan leaves of a model's weights, by which the next checkpoint is judged. Its size is bounded."""

import base64
import heapq
import json
import math
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainSerializer
from pydantic_core import to_json

from ckptsync.model.record import Document, fingerprint

MAX_HISTORY = 8
MAX_NAME = 200
SAMPLE_UNIT = 31
"""Samples are stored as bytes, in which this stands for one typical deviation."""
AVERAGE = "(EMA) "
"""What the names of averaged weights begin with here, since in their own file they may be the model's."""

_ROOM_FOR_HISTORY, _ROOM_FOR_A_PAST = 12_000, 12
_MOST_BUCKETS, _MAX_FILE_PATTERNS, _NAMES_SAMPLED, _MAX_FIGURES = 4096, 40, 64, 200
_MAX_UNPACKED = 50_000_000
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
    checksum: int = 0
    """Of all its bits, or 0 if that is not known."""
    has_negatives: bool = False


class Past(NamedTuple):
    """How one tensor has changed between the last good saves. Its first two figures fade with each save."""

    turn: float | None = None
    """The largest angle, in radians, between its samples in one save and the next."""
    growth: float = 1
    """The largest factor by which its size or its largest value changed."""
    moves: int = 0
    """In how many saves in a row it has changed."""
    was_zeroed: bool = False
    was_reset: bool = False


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
    has_no_state: bool = False
    """The optimizer has state for other matrices, and none of this one's shape."""
    past: Past | None = None

    @classmethod
    def of(
        cls, name: str, kind: Kind, dtype: str, shape: tuple[int, ...], values: Values, is_average: bool = False
    ) -> Self:
        name, elements = AVERAGE * is_average + name[-MAX_NAME:], math.prod(shape)
        is_blank = values.zeros + values.faded > 0.99 * elements
        layout = _checksum(f"{plain_name(name)}{shape}")
        return cls(name, kind, dtype[:20], shape[:8], 1, elements, layout, int(is_blank), values)

    @property
    def is_average(self) -> bool:
        return self.name.startswith(AVERAGE)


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
    """Format 2 judged the loss by this. The ledger has the losses now."""
    probe_growth: float | None = None
    """By what factor its loss on the probe's text grew."""
    checksums: tuple[int, ...] = ()
    """Of some of the earlier checkpoint's matrices."""
    optimizer_steps: float | None = None
    """By how much the optimizer's own count went up or down."""


def _unpacked(rows: object) -> object:
    if not isinstance(rows, str):
        return rows
    try:
        return json.loads(zlib.decompressobj().decompress(base64.b64decode(rows), _MAX_UNPACKED))
    except zlib.error as error:
        raise ValueError("its rows cannot be unpacked") from error


def _packed(rows: Sequence[Row]) -> str:
    return base64.b64encode(zlib.compress(to_json(rows))).decode()


class Summary(Document):
    """A checkpoint's weights and training state, in at most `max_bytes`."""

    rows: Annotated[tuple[Row, ...], BeforeValidator(_unpacked), PlainSerializer(_packed, when_used="json")] = ()
    buckets: int = 0
    """If not 0, the tensors were too many for a row each. They share this many of each kind, by their names' hash."""
    names: tuple[int, ...] = ()
    """The lowest checksums of the tensors' names. They show how many names two models share."""
    files: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """By name with `#` for each number, how many files hold weights or optimizer state, and how many elements."""
    garbled: tuple[str, ...] = ()
    """Files that are named like weights, and in which no tensor was found."""
    figures: dict[str, float] = Field(default_factory=dict)
    """The counters of its optimizer and scheduler, and checksums of its tokenizer and of its config's values."""
    bad_state: str | None = None
    """As in `Scan`."""
    is_partial: bool = False
    """Some of its weights could not be read."""
    history: tuple[Drift, ...] = ()
    """How the run came to this checkpoint, the latest change last."""

    compact: ClassVar[bool] = True

    @property
    def weights_hash(self) -> str:
        """Equal for the same weights, in whatever format and files they are saved."""
        return fingerprint(sorted(row.values[:6] for row in self.rows if row.kind != "other" and not row.is_average))[
            :16
        ]

    def by_key(self, buckets: int) -> dict[object, Row]:
        """Returns the rows, by a key that finds the same tensors in another summary with that many buckets."""
        return _merged(self.rows, buckets)


def max_bytes(tensors: int) -> int:
    return 256_000 if tensors <= 2_000 else 1_000_000


def summarise(rows: Iterable[Row], parts: Sequence[Summary] = (), facts: Summary | None = None) -> Summary:
    """Builds a summary of these rows and those of other nodes' `parts`. `facts` has all else that the scan found."""
    rows, facts = list(rows), facts or Summary()
    checksums = {_checksum(plain_name(row.name)) for row in rows if not row.is_average}
    rows += [row for part in parts for row in part.rows]
    # Where nodes differ, as in their ranks' counters, the highest figure counts.
    figures = dict(sorted(figure for one in (facts, *parts) for figure in one.figures.items()))
    summary = facts.replace(
        names=tuple(heapq.nsmallest(_NAMES_SAMPLED, checksums.union(*(part.names for part in parts)))),
        files=dict(heapq.nlargest(_MAX_FILE_PATTERNS, facts.files.items(), key=lambda item: item[1][1])),
        garbled=tuple(sorted({name[-MAX_NAME:] for one in (facts, *parts) for name in one.garbled})[:5]),
        figures={name: figures[name] for name in heapq.nsmallest(_MAX_FIGURES, figures, key=len)},
    )
    room = max_bytes(sum(row.pieces for row in rows)) - _ROOM_FOR_HISTORY
    for buckets, shortened in _ever_shorter(rows, common_buckets(*parts)):
        # No row is shorter than its samples, and a model may have a hundred thousand.
        if sum(20 + 0.8 * len(row.values.samples) for row in shortened) < room or buckets == 1:
            summary = summary.replace(rows=shortened, buckets=buckets)
            if len(summary.encode()) + _ROOM_FOR_A_PAST * len(shortened) <= room:
                break
    return summary


def _ever_shorter(rows: list[Row], buckets: int) -> Iterator[tuple[int, list[Row]]]:
    """A tensor keeps a row of its own for as long as fewer samples make room for that."""
    rows = list(_merged(rows, buckets).values())
    yield buckets, rows
    for most in (64, 32):
        rows = [row._replace(values=row.values._replace(samples=_encoded(samples_of(row, most)))) for row in rows]
        yield buckets, rows
    while buckets != 1:
        buckets = buckets // 2 or _MOST_BUCKETS
        rows = list(_merged(rows, buckets).values())
        yield buckets, rows


def by_pattern(elements: Iterable[tuple[str, int]]) -> dict[str, tuple[int, int]]:
    """`Summary.files`, from each file and its count of elements."""
    files: dict[str, tuple[int, int]] = {}
    for file, count in elements:
        before = files.get(file_pattern(file), (0, 0))
        files[file_pattern(file)] = before[0] + 1, before[1] + count
    return files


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
    return AVERAGE * name.startswith(AVERAGE) + _WRAPPERS.sub("", name.removeprefix(AVERAGE))


def file_pattern(name: str) -> str:
    return re.sub(r"\d+", "#", name[-MAX_NAME:])


def samples_of(row: Row, most: int = 128) -> Sequence[int]:
    """They are thinned by halves, so that two summaries which kept different numbers still have some in common."""
    samples = array("b", base64.b64decode(row.values.samples))
    while len(samples) > most:
        samples = samples[::2]
    return samples


def _encoded(samples: Iterable[int]) -> str:
    return base64.b64encode(array("b", samples)).decode()


def rounded(value: float) -> float:
    """To the four digits that are worth storing."""
    return float(f"{min(value, 1e300):.4g}")


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _merged(rows: Iterable[Row], buckets: int) -> dict[object, Row]:
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        name = plain_name(row.name)
        groups[(row.kind, row.is_average, _checksum(name) % buckets) if buckets else name].append(row)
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
        checksum=sum(row.values.checksum for row in rows) % 2**32,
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
    return _encoded(max(-127, min(127, round(value * scale))) for value in sums)
