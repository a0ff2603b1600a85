"""Reads settings from keywords, flags and a config file, and explains every mistake in them."""

import contextlib
import difflib
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ckptsync.config import sweeps, values
from ckptsync.config.schema import Config, Service, Settings
from ckptsync.errors import UsageError
from ckptsync.model.destination import is_a_path


def settings(**given: object) -> Settings:
    """One run from keywords. `None` means that a setting was not given."""
    return load(None, given).runs[0]


def local_settings(**given: object) -> Settings:
    """For a command that reads a source and has no DEST."""
    return settings(dest="no/destination", **given)


def load(file: Path | None, flags: Mapping[str, object], ignored: Collection[str] = ()) -> Config:
    """Reads a config file, if there is one, and lays the flags over it. Every mistake is reported at once.

    The `ignored` keys are left out unread.
    """
    flags = {key: value for key, value in flags.items() if value is not None}
    mistakes: list[str] = []
    top = _read(file) if file else {}
    tables = top.pop("run", [{}])
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise UsageError(f"{file}: run must be one or more tables; write [[run]] above each.")

    def validate(schema: type[Any], table: Mapping[str, object], number: int = 0) -> Any:
        def where(key: str) -> str:
            if key in flags or not file:
                plain = {"source": "SOURCE", "dest": "DEST", "webhook": "CKPTSYNC_WEBHOOK"}
                return plain.get(key, f"--{key.replace('_', '-')}")
            return f"{file}: " + (f"run {number}: {key}" if key in table or (key not in top and table) else key)

        ours = {k: v for k, v in (top | dict(flags)).items() if (k in Service.model_fields) == (schema is Service)}
        merged = ours | {key: value for key, value in table.items() if key not in flags}
        merged = {key: value for key, value in merged.items() if key not in ignored}
        for key in merged.keys() - flags.keys():
            try:
                merged[key] = _expanded(key, merged[key], file.absolute().parent if file else Path())
            except KeyError as unset:
                mistakes.append(f"{where(key)}: ${unset.args[0]} is not set; set it, or write $$ for a dollar sign.")
        try:
            return schema.model_validate(merged)
        except ValidationError as error:
            mistakes.extend(_explain(error, where))

    if url := os.environ.get("CKPTSYNC_WEBHOOK"):
        flags["webhook"] = url
    service = validate(Service, {})
    runs = [validate(Settings, table, number) for number, table in enumerate(tables, 1)]
    destinations = [run.dest for run in runs if run]
    mistakes += [
        f"{file}: two runs have the dest {dest}; give each a prefix of its own."
        for dest in destinations
        if destinations.count(dest) > 1
    ]
    mistakes += [
        f"{run.source} has a wildcard, so each folder needs a place of its own; put {{name}} in DEST, "
        f"as in '{run.dest}/{{name}}'."
        for run in runs
        if run and sweeps.lacks_a_name(run)
    ]
    mistakes += [
        f"{run.dest} lies inside {run.source}, where its copies would be taken for new saves; choose a DEST outside it."
        for run in runs
        if run and run.source and run.dest.lies_in(run.source)
    ]
    if mistakes:
        raise UsageError("\n".join(dict.fromkeys(mistakes)))
    return Config(tuple(runs), service)


def load_for(file: Path | None, dest: str | None, flags: Mapping[str, object], ignored: Collection[str] = ()) -> Config:
    """As `load`, but `dest` picks one of a file's several runs, or one of a sweep's."""
    if not (file and dest and len(_read(file).get("run") or ()) > 1):
        return load(file, {**flags, "dest": dest}, ignored)
    loaded, wanted = load(file, flags, ignored), settings(dest=dest).dest
    same = (run for run in loaded.runs if run.dest == wanted)
    members = (run for run in loaded.runs if run.dest.is_sweep and run.dest.covers(wanted))
    if not (run := next(same, None) or next(members, None)):
        raise UsageError(
            f"{file} has no run for {wanted}; choose one of: {', '.join(str(r.dest) for r in loaded.runs)}."
        )
    chosen = run if run.dest == wanted else run.model_copy(update={"dest": wanted, "source": None})
    return Config((chosen,), loaded.service)


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(1_000_001)
        if len(data) > 1_000_000:
            raise UsageError(f"{file} is over 1 MB, so it is hardly a config; give --config a TOML file.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {file} ({error.strerror}); check the path given to --config.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML in UTF-8 ({error}); correct it there.") from None


def _expanded(key: str, value: object, folder: Path) -> object:
    """Fills in variables, and takes paths from the file's own folder, so that a service finds what a shell does."""
    if key in ("on_good", "on_bad") and isinstance(value, str | list):
        with contextlib.suppress(ValueError):
            words = shlex.split(value) if isinstance(value, str) else list(map(str, value))
            words = [str(_expanded("", word, folder)) for word in words]
            return [str(folder / word) if word.startswith(("./", "../")) else word for word in words]
    if isinstance(value, list):
        return [_expanded(key, item, folder) for item in value]
    if isinstance(value, dict):
        return {name: _expanded("", item, folder) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    text = re.sub(
        r"\$(?:\$|\{(\w+)\}|([A-Za-z_]\w*))", lambda m: os.environ[m[1] or m[2]] if m.lastindex else "$", value
    )
    is_path = key in ("source", "spool", "loader", "started_from", "probe") or (key == "check_python" and "/" in text)
    is_path = is_path or (key == "model_config" and (folder / values.home(text)).exists())
    is_path = is_path or (key == "dest" and is_a_path(text) and not text.startswith("file:"))
    if is_path and text:
        return str(folder / values.home(text))
    return values.home(text) if key == "attach" else text


def _explain(error: ValidationError, where: Callable[[str], str]) -> Iterator[str]:
    for mistake in error.errors():
        key = str(mistake["loc"][0])
        if mistake["type"] == "missing":
            problem = "it is missing; say where the run is stored, such as user/repo or ./folder"
        elif mistake["type"] != "extra_forbidden":
            problem = re.sub("^Value error, ", "", mistake["msg"]).replace("Input should", "it must").rstrip(".")
        elif key in Service.model_fields:
            problem = "all runs share it; move it above the first [[run]]"
        elif "token" in key:
            problem = "the token is never in the config; set HF_TOKEN, or run `hf auth login`"
        else:
            nearest = difflib.get_close_matches(
                key, [*Settings.public_names().values(), *Service.model_fields, "run"], 1, 0
            )
            problem = f"there is no such setting; the nearest is {nearest[0]}"
        yield f"{where(key)}: {problem}."
