"""The event log. It goes to the standard `ckptsync` logger, so that a program that embeds us decides where."""

import logging

import structlog
from structlog.typing import EventDict, WrappedLogger

from ckptsync.util.secrets import redacted


def _as_record(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    fields = {key: redacted(v) if isinstance(v, str) else v for key, v in event.items() if v is not None}
    line = " ".join(str(value) if key == "event" else f"{key}={value!r}" for key, value in reversed(fields.items()))
    return {"msg": line, "exc_info": fields.pop("exc_info", None), "extra": {"fields": fields}}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("ckptsync"), [_as_record], structlog.stdlib.BoundLogger
)
