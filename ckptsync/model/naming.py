"""Takes a name apart into its numbers, says what each counts, and from that which series the name is of."""

import functools
import re
from collections.abc import Collection
from enum import IntEnum, auto
from typing import NamedTuple


class Counts(IntEnum):
    """What a number counts. From GLUED on it may be the step, and the later the more likely."""

    NOTHING = auto()
    """A metric, a setting, a size or a hash."""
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
_HASH = r"(?<![a-z])(?=[a-f\d]{8})(?!ba\d+(?![a-f\d]))(?=[a-f]*\d)(?=\d*[a-f])[a-f\d]+(?![a-z])"
_MEASURE = r"((?<=[_=])-)?\d+(\.\d+(e[-+]?\d+)?|e[-+]\d+)|(?<==)(-\d+|nan|-?inf)|\d+(x\d+)?[bm](?![a-z])|\d+x\d+"
_NUMBER = re.compile(
    rf"(?<!\d)(?:\d{{1,9}}\.\d{{1,3}}k(?![a-z])|(?P<time>{_DATE})(?!\d)|(?P<measure>{_HASH}|{_MEASURE})|\d+(k(?![a-z]))?)"
)
_SUFFIX = re.compile(r"(\.[a-z]+\d?|\.data-\d+-of-\d+)*$")
_METRIC = re.compile(
    r".*(loss|acc|accuracy|score|reward|error|metric)|rew|err|ppl|perplexity|fid|bleu|[wc]er|map|m?iou|dice|auc|auroc"
    r"|psnr|ssim|r?mse|mae|val|valid|eval|best"
)
_SETTING = re.compile(r".*(lr|rate|decay|ratio)|wd|drop(out)?|temp(erature)?|alpha|beta|gamma|lambda|eps|momentum")
_SEEN_SO_FAR = re.compile(r"(tokens?|tok|samples|examples|images|frames)(seen)?")
_A_LENGTH = re.compile(r"(max|warmup|total|num|decay|from)[-_]?[a-z]*[-_=]?$|(steps|iters|epochs)[-_=]?$")
_A_MODEL = re.compile(r"|model|weights|net|network|state|save|backup")
_USUAL_SIZES = (128, 224, 256, 384, 512, 768, 1024, 2048, 4096, 8192)


class Field(NamedTuple):
    """One number in a name."""

    text: str
    counts: Counts
    looks_like_a_step: bool = False
    """It would be taken for one even if the name had no siblings to show that it grows."""
    before: str = ""
    """All of the name that comes before it."""

    @property
    def word(self) -> str:
        return _last_word(self.before)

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
        field = Field(match[0], counts, before=stem[: match.start()])
        fields.append(field._replace(looks_like_a_step=counts >= Counts.GLUED and _stands_out(field, match, label)))
    # A time may end in a fraction or a counter, which has no word before it.
    if any(field.counts is Counts.TIME for field in fields):
        fields = [
            f._replace(counts=Counts.TIME, looks_like_a_step=False) if _may_be_a_fraction(f) else f for f in fields
        ]
    return Name(_NUMBER.sub("#", stem) + suffix, tuple(fields), label)


def _last_word(text: str) -> str:
    return re.split("[^a-z]", text.rstrip("-_=+. "))[-1]


def _may_be_a_fraction(field: Field) -> bool:
    return Counts.GLUED <= field.counts <= Counts.NEXT and len(field.text) < 3 and not field.word


def _counts(match: re.Match[str], previous: Counts | None) -> Counts:
    before, after = match.string[: match.start()], match.string[match.end() :]
    word = _last_word(before)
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
    if word == "s" and previous is Counts.EPOCHS:
        return Counts.STEPS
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


@functools.lru_cache(maxsize=8192)
def series_of(path: str, step: int | None, epoch: float | None = None) -> str:
    """The path with `#` for its step and for what moves with the step: an epoch, a date or a metric.

    Any other number stays as it is, since it may be all that tells one experiment from another. `step` and `epoch` are
    the checkpoint's, by which a number that has no word is known.
    """
    *folders, name = path.split("/")
    if folders and _is_named_after_its_save(folders[-1], name, step):
        folders[-1] = _with_blanks(folders[-1], step, epoch)
    # Lightning adds a version where a name is taken.
    return "/".join([*folders, _with_blanks(re.sub(r"-v\d+(?=\.ckpt$)", "", name), step, epoch)])


def tag_of(path: str, step: int | None) -> str | None:
    """The times, job numbers and hashes in a name. One name cannot show whether they are the save's or the run's."""

    def is_ambiguous(field: Field) -> bool:
        if field.counts is Counts.TIME:
            return sum(map(str.isdigit, field.text)) not in (1, 2, 8)
        if field.counts is Counts.NOTHING:
            return bool(re.fullmatch(_HASH, field.text))
        return len(field.text) > 4 and field.value > (step or 0) + 1 and field.counts is not Counts.STEPS

    return " ".join(field.text for field in parse(path.rpartition("/")[2]).fields if is_ambiguous(field)) or None


def is_numbered_as_a_run(series: str) -> bool:
    """Whether its saves have a name each. `last.pt`, `best_500.pt` and a final model are a run's other names."""
    return "#" in series and not re.search("best|last|latest|final", parse(series.rpartition("/")[2]).label)


def _is_named_after_its_save(folder: str, name: str, step: int | None) -> bool:
    """As in `500/ckpt.pt`, `epoch_1/step_5` and `epoch=1-val/loss=0.5.ckpt`."""
    is_the_step = folder == str(step).zfill(len(folder)) and not re.search(r"\d", name)
    is_cut_from_a_metric = "=" in name and re.search(r"(epoch|step)=\d", folder)
    return bool(is_the_step or is_cut_from_a_metric or re.fullmatch(r"epoch[-_=]?\d+", folder))


def _with_blanks(name: str, step: int | None, epoch: float | None) -> str:
    fields, name = parse(name).fields, name if len(name.lower()) == len(name) else name.lower()
    counters = [field for field in fields if field.counts >= Counts.RANKS]
    its_steps = [field for field in counters if _is_about(field, step)]
    its_step = max(its_steps, key=lambda f: (f.counts is Counts.STEPS, f.value == step, f.counts), default=None)
    is_alone = len(counters) == 1 and not name.isdecimal()
    moving: list[Field] = []
    for previous, field, following in zip((None, *fields), fields, (*fields[1:], None), strict=False):
        if _SEEN_SO_FAR.fullmatch(field.word) and field is not its_step:
            moves = bool(moving)
        elif field.counts is Counts.NOTHING:
            moves = _is_measured(field, comes_late=bool(moving))
        else:
            # `checkpoint_2_5000` is an epoch and a step, and `backup-270-2-70` a step with what follows from it.
            is_chained = previous in moving and not field.word and field.counts >= Counts.GLUED
            leads = following is not None and following.counts is Counts.NEXT and field.counts is Counts.SAVES
            moves = field is its_step or is_chained or leads or _counts_saves(field, epoch, is_alone=is_alone)
        moving += [field] * moves
    for field in reversed(moving):
        name = f"{name[: len(field.before)]}#{name[len(field.before) + len(field.text) :]}"
    return name


def _is_about(field: Field, value: float | None) -> bool:
    """One of the two may count from 0, and the other from 1."""
    return value is not None and abs(field.value - value) <= 1


def _counts_saves(field: Field, epoch: float | None, *, is_alone: bool) -> bool:
    """For a number that is not the step. `is_alone` means that its name has no other counter."""
    if field.counts < Counts.GLUED or field.counts is Counts.NEXT:
        return field.counts in (Counts.TIME, Counts.NEXT)
    if field.counts in (Counts.EPOCHS, Counts.STEPS):
        return is_alone or not _A_LENGTH.search(field.before)
    has_no_other_meaning = field.counts is Counts.SAVES or bool(_A_MODEL.fullmatch(field.word))
    return is_alone + has_no_other_meaning + _is_about(field, epoch) > 1


def _is_measured(field: Field, *, comes_late: bool) -> bool:
    """Whether it is a metric or a save's hash, and no setting. Those are round, and tend to come first."""
    if field.text in ("nan", "inf", "-inf"):
        return True
    if _METRIC.fullmatch(field.word) and not re.search(r"grad[-_]?acc\W?_?$", field.before):
        # As a weight, in `aux_loss0.01`, it has one digit that counts.
        return (
            comes_late
            or ("." in field.text and len(field.text.replace(".", "").lstrip("-0")) > 1)
            or "=" in field.before
        )
    if re.fullmatch(_HASH, field.text):
        return comes_late
    if _SETTING.fullmatch(field.word) or not (decimal := re.fullmatch(r"-?(\d+)\.(\d+)", field.text)):
        return False
    digits = len("".join(decimal.groups()).lstrip("0"))
    if field.word:
        return comes_late and (digits > 2 or field.before.endswith("="))
    return digits > 2 or (comes_late and (digits > 1 or len(decimal[2]) == 2))


def spelt_as(metric: str | None, names: Collection[str]) -> str | None:
    """Of these names, the metric's. Its letter case counts only where two of them differ in nothing else."""
    if not metric or metric in names:
        return metric
    alike = {name for name in names if name.casefold() == metric.casefold()}
    return alike.pop() if len(alike) == 1 else None
