"""Takes a name apart into its numbers, each with what the words around it say that it counts."""

import functools
import re
from enum import IntEnum, auto
from typing import NamedTuple


class Counts(IntEnum):
    """What a number counts. From GLUED on it may be the step, and the later the more likely."""

    NOTHING = auto()
    """A metric, a size or a hash."""
    TIME = auto()
    RUNS = auto()
    RANKS = auto()
    GLUED = auto()
    """It is inside a word, as in `net500` or `resnet50`."""
    BARE = auto()
    NEXT = auto()
    """It comes right after a number that has a word, as in `checkpoint_2_5000`."""
    EPOCHS = auto()
    SAVES = auto()
    STEPS = auto()


_WORDS = {
    Counts.STEPS: r".*(step|iter|iteration|update)s?|it|itr|ba|gs|kimg",
    Counts.SAVES: r".*(checkpoint|ckpt|chkpt|snapshot)s?",
    Counts.EPOCHS: r".*epochs?|ep|episodes?|round",
    Counts.RANKS: r".*rank|shard|part|of|[tpdm]p|layer|expert|agent|node|worker|gpu|device|process|stage",
    Counts.RUNS: r"seed|version|v|fold|run|exp|trial|job|sweep",
    Counts.NOTHING: r".*(loss|acc|accuracy|score|reward)|rew|ppl|fid|bleu|wer|map|top|lr|bs|dim|size|fp|bf|int",
}
_LABELS = r"(?<![a-z])(best|last|latest|final|prev|previous|old|bkp|bak|backup|init|initial|interrupted)(?![a-z])"
_DATE = (
    r"20[2-9]\d[-_]?(0[1-9]|1[0-2])[-_]?(0[1-9]|[12]\d|3[01])([-_t+ ]?[0-2]\d([-_:]?[0-5]\d){1,2})?"
    r"|[0-2]\d([-:][0-5]\d){2}|1[5-9]\d{8}"
)
_HASH = r"(?<![a-z])(?=[a-f\d]{8})[a-f]*(\d+[a-f]+){2}[a-f\d]*(?![a-z])"
_MEASURE = r"((?<=[_=])-)?\d+(\.\d+(e[-+]?\d+)?|e[-+]\d+)|(?<==)(-\d+|nan|-?inf)|\d+(x\d+)?[bm](?![a-z])|\d+x\d+"
_NUMBER = re.compile(
    rf"(?<!\d)(?:\d{{1,9}}\.\d{{1,3}}k(?![a-z])|(?P<time>{_DATE})(?!\d)|(?P<measure>{_HASH}|{_MEASURE})|\d+(k(?![a-z]))?)"
)
_SUFFIX = re.compile(r"(\.[a-z]+\d?|\.data-\d+-of-\d+)*$")
_USUAL_SIZES = (128, 224, 256, 384, 512, 768, 1024, 2048, 4096, 8192)


class Field(NamedTuple):
    """One number in a name."""

    text: str
    counts: Counts
    looks_like_a_step: bool = False
    """It would be taken for one even if the name had no siblings to show that it grows."""

    @property
    def value(self) -> int:
        return round(float(self.text[:-1]) * 1000) if self.text.endswith("k") else int(self.text)

    @property
    def is_usual_size(self) -> bool:
        return self.value in _USUAL_SIZES


class Name(NamedTuple):
    """A name, taken apart."""

    pattern: str
    """With `#` for each number. The names of a series have the same."""
    fields: tuple[Field, ...]
    label: str
    """Such as `best`, or the `v1` with which Lightning avoids a name that is taken."""

    @property
    def is_dated(self) -> bool:
        return any(field.counts is Counts.TIME for field in self.fields)

    @property
    def is_only_a_label(self) -> bool:
        """Whether it says no more than that this is a save, and which or of when: `best_model`, `CKPT+2026-03-01`."""
        rest = re.sub(rf"{_LABELS}|checkpoint|ckpt|snapshot|model|save|weights|[\W_]", "", self.pattern)
        return not rest and (self.is_dated or bool(re.search(_LABELS, self.pattern)))


@functools.lru_cache(maxsize=8192)
def parse(name: str) -> Name:
    lowered = name.lower()
    stem = _SUFFIX.sub("", lowered, count=1)
    suffix = re.sub(r"\d+", "#", lowered[len(stem) :])
    stem, *version = re.split(r"-(v\d+)$", stem)
    label = "".join([*re.findall(_LABELS, lowered), *version])
    fields: list[Field] = []
    for match in _NUMBER.finditer(stem):
        counts = _counts(match, fields[-1].counts if fields else None)
        field = Field(match[0], counts)
        fields.append(field._replace(looks_like_a_step=counts >= Counts.GLUED and _stands_out(field, match, label)))
    # A time may end in a fraction or a counter, which has no word before it.
    if any(field.counts is Counts.TIME for field in fields):
        fields = [
            Field(f.text, Counts.TIME) if Counts.GLUED <= f.counts <= Counts.NEXT and len(f.text) < 3 else f
            for f in fields
        ]
    return Name(_NUMBER.sub("#", stem) + suffix, tuple(fields), label)


def _counts(match: re.Match[str], previous: Counts | None) -> Counts:
    before, after = match.string[: match.start()], match.string[match.end() :]
    word = re.split("[^a-z]", before.rstrip("-_=+. "))[-1]
    by_word = next((counts for counts, words in _WORDS.items() if re.fullmatch(words, word)), None)
    if match["measure"] or len(match[0]) > 18:
        return Counts.TIME if match["time"] else Counts.NOTHING
    if match["time"] and not (by_word is Counts.STEPS and match[0].isdigit()):
        return Counts.TIME
    if after.startswith("-of-") or re.search(r"^__|mp_rank(_\d+)+_$", before):
        return Counts.RANKS
    if unit := re.match(r"[-_ ]?(steps?|iters?|epochs?)(?![a-z]|[-_= ]?\d)", after):
        return Counts.EPOCHS if unit[1].startswith("e") else Counts.STEPS
    # By itself, `e1` is more often an experiment than an epoch.
    if word == "e" and match.string != f"e{match[0]}":
        return Counts.EPOCHS
    if by_word:
        return by_word
    if previous and not word and re.search(r"\d[-_]$", before):
        return Counts.NEXT if previous >= Counts.EPOCHS else Counts.BARE
    return Counts.GLUED if before[-1:].isascii() and before[-1:].isalpha() else Counts.BARE


def _stands_out(field: Field, match: re.Match[str], label: str) -> bool:
    if field.counts >= Counts.NEXT or len(field.text) > 5 or (len(field.text) > 1 and field.text.startswith("0")):
        return True
    is_at_an_end = not match.start() or match.end() == len(match.string)
    if field.counts is Counts.GLUED:
        return match.string[: match.start()].endswith("model") or (len(field.text) > 3 and not field.is_usual_size)
    return is_at_an_end or (len(field.text) > 2 and not field.is_usual_size and not label)
