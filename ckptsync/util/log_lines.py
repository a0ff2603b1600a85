"""How events are written: as JSON, for the journal, or for a person."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from ckptsync.util import text

_PRIORITIES = {"error": 3, "warning": 4, "info": 6}
_COLOURS = {"error": 31, "warning": 33}


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time, since a progress bar replaces it in order to stay below the lines.
        try:
            sys.stderr.write(self.format(record) + "\n")
        except BrokenPipeError:
            # Nobody reads any more, which must change neither the work nor the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        except OSError:
            self.handleError(record)


def configure(*, as_json: bool, quiet: bool) -> None:
    processors: list[Processor] = [_fields, structlog.processors.add_log_level, structlog.processors.format_exc_info]
    if as_json:
        processors += [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    elif _is_journal():
        processors += [lambda _, __, event: f"<{_PRIORITIES[event['level']]}>{_line(event)}"]
    else:
        clock = "%H:%M:%S" if sys.stderr.isatty() else "%Y-%m-%d %H:%M:%S"
        processors += [structlog.processors.TimeStamper(clock, utc=False), _for_a_person]
    handler = _Stderr()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors))
    logger = logging.getLogger("ckptsync")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.CRITICAL if quiet else logging.INFO)


def _is_journal() -> bool:
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _fields(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    return {**event["_record"].fields, "exc_info": event.get("exc_info")}


def _for_a_person(_: WrappedLogger, __: str, event: EventDict) -> str:
    colour = _COLOURS.get(event["level"]) if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else None
    line = f"{event.pop('timestamp')} {_line(event)}"
    if sys.stderr.isatty():
        first, *trace = line.split("\n")
        line = "\n".join([*text.wrapped(first, text.width(sys.stderr), later="    "), *trace])
    return f"\x1b[{colour}m{line}\x1b[0m" if colour else line


def _line(event: EventDict) -> str:
    words = [event.pop("event")]
    trace = event.pop("exception", None)
    for key in sorted(event.keys() - {"level"}, key=lambda key: (key != "checkpoint", key == "run", key)):
        value = text.printable(str(event[key]))
        words.append(f"{key}=" + ('"{}"'.format(value.replace('"', '\\"')) if " " in value or '"' in value else value))
    return " ".join(words) + (f"\n{trace}" if trace else "")
