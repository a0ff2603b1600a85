"""How a command's flags change the rules that are stored with a run."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator

from ckptsync.config import Settings
from ckptsync.errors import UsageError
from ckptsync.model import naming
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Save
from ckptsync.model.verdict import PROBE_LOSS

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|(^|[\W_])(ppl|nll|ce|bpb|wer|cer|mse|mae|rmse|fid|error)$", re.I)


def with_flags(ledger: Ledger, settings: Settings) -> Rules:
    """Returns its rules as the flags change them. Each flag changes its own rule and no other."""
    rules = ledger.rules
    given = {key: value for key in Rules.model_fields if (value := getattr(settings, key, None)) is not None}
    if settings.metric and settings.metric != "off":
        stored = {name for entry in ledger.listed()[:20] for name in entry.metrics} or {rules.metric or ""}
        given["metric"] = naming.spelt_as(settings.metric, stored) or settings.metric
    lifted = {
        key: None
        for key, value in given.items()
        if key != "health" and (value == "off" or (value == "all" and key != "keep"))
    }
    if settings.metric and given.get("metric") != rules.metric and not settings.mode:
        given["mode"] = "min" if _LOWER_IS_BETTER.search(settings.metric) else None
    return rules.replace(**given | lifted)


class NeedsMode(UsageError):
    """It is not known which end of the metric is better."""


def check(rules: Rules) -> None:
    """Refuses rules that cannot be applied."""
    for flag in ("keep_best", "guard"):
        if getattr(rules, flag) and not rules.metric:
            raise UsageError(f"--{flag.replace('_', '-')} needs a metric; add one, such as --metric eval_loss.")
        if getattr(rules, flag) and not rules.mode:
            raise NeedsMode(
                f"It is not clear whether {rules.metric} should rise or fall; add --mode max or --mode min."
            )


@contextlib.contextmanager
def spelling_first(saves: Callable[[], Collection[Save]], metric: str | None) -> Iterator[None]:
    """Before it asks for --mode, refuses a metric that none of the saves has."""
    try:
        yield
    except NeedsMode:
        check_metric(saves(), metric)
        raise


def check_metric(entries: Collection[Save], metric: str | None, log_problems: Iterable[str] = ()) -> None:
    """Refuses a metric that no checkpoint has. It is most likely misspelled, and would protect nothing."""
    if metric == PROBE_LOSS:
        entries = [entry for entry in entries if isinstance(entry, Entry) and entry.checked_at]
        if entries and not any(metric in entry.metrics for entry in entries):
            raise UsageError(
                f"No checkpoint has a {metric}, which needs a language model's forward pass and its tokenizer; "
                "choose another --metric."
            )
    if metric and entries and not any(naming.spelt_as(metric, entry.metrics) for entry in entries):
        names = ", ".join(sorted({name for entry in entries for name in entry.metrics})[:30])
        remedy = f"choose one of: {names}" if names else "--attach the log that has it"
        causes = "".join(f", and {problem}" for problem in [*log_problems][:2])
        raise UsageError(
            f"No checkpoint has the metric {metric!r}{causes}; {'mend that log, or ' * bool(causes)}{remedy}."
        )
