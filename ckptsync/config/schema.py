"""The one schema behind the flags, the config file and the Python API's keywords."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from ckptsync.config import values
from ckptsync.config.values import Node
from ckptsync.model.destination import Destination

Size = Annotated[int | None, BeforeValidator(values.size)]
Duration = Annotated[float, BeforeValidator(values.duration)]
Count = Annotated[int | Literal["all", "off"] | None, BeforeValidator(values.count)]
Texts = Annotated[tuple[str, ...], BeforeValidator(values.texts)]


def _setting(group: str, metavar: str, description: str, default: object = None, alias: str | None = None) -> Any:
    """`alias` is the name that people use, for one that pydantic keeps for itself."""
    return Field(default, alias=alias, description=description, json_schema_extra={"group": group, "metavar": metavar})


class _Schema(BaseModel):
    """Settings that cannot be changed, and that refuse an unknown key."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Settings(_Schema):
    """One run. A key `keep_every` is the flag `--keep-every`."""

    dest: Annotated[Destination, BeforeValidator(values.destination)]
    source: Annotated[Path | None, BeforeValidator(values.path)] = None

    keep: Count = _setting("Retention", "N", "Keep the newest N good checkpoints, or all.")
    keep_every: Count = _setting("Retention", "STEPS", "Also keep each step that is a multiple of this, or off.")
    keep_steps: Annotated[tuple[int, ...] | Literal["off"] | None, BeforeValidator(values.steps)] = _setting(
        "Retention", "A,B", "Also keep these steps, or off."
    )
    keep_best: Count = _setting("Retention", "N", "Also keep the N best by --metric, or off.")
    keep_optimizer: Count = _setting(
        "Retention", "N", "Keep optimizer state only in the newest N checkpoints that have it, or off."
    )
    metric: Annotated[str, AfterValidator(values.unicode)] | None = _setting(
        "Retention", "NAME", "The metric's dotted name, such as eval_loss."
    )
    mode: Literal["min", "max"] | None = _setting("Retention", "min|max", "Which end of the metric is better.")
    group_by: Annotated[str | None, BeforeValidator(values.grouping)] = _setting(
        "Retention", "line|folder|model|none", "What the rules apply to. Default: each line by itself."
    )
    squash: bool | None = _setting("Retention", "", "Free storage by squashing. Default: only in a repo that was new.")

    device: Annotated[str, BeforeValidator(values.device)] = _setting(
        "Checks", "DEVICE", "auto, cuda, cuda:N, cpu, or none for no forward pass.", "auto"
    )
    loader: Annotated[str | None, BeforeValidator(values.loader)] = _setting(
        "Checks", "FILE.py:FUNCTION", "Builds the model and its inputs for the forward pass."
    )
    config_for_shards: Annotated[str | None, BeforeValidator(values.model_config)] = _setting(
        "Checks",
        "PATH|MODEL",
        "The transformers config of DCP, FSDP or ZeRO shards that have none beside them.",
        alias="model_config",
    )
    probe: Annotated[Path | None, BeforeValidator(values.probe)] = _setting(
        "Checks", "FILE", "Measure probe_loss on the start of this text."
    )
    trust_remote_code: bool = _setting("Checks", "", "Run the model code inside a checkpoint.", False)
    guard: Annotated[float | Literal["off"] | None, BeforeValidator(values.ratio)] = _setting(
        "Checks", "RATIO", "Reject a checkpoint whose metric is this much worse than the best, or off."
    )
    health: Literal["hold", "warn", "off"] | None = _setting(
        "Checks",
        "hold|warn|off",
        "What to do with a checkpoint that does not follow from the last good one. Default: hold.",
    )
    require: Literal["intact", "verified"] = _setting("Checks", "verified", "Count intact as a failure.", "intact")
    read_back: Literal["full", "sampled"] = _setting("Checks", "full|sampled", "How much to fetch as proof.", "full")
    check_python: Annotated[str | None, BeforeValidator(values.program)] = _setting(
        "Checks", "PYTHON", "Run the forward pass in this Python."
    )
    check_launcher: Annotated[str | None, BeforeValidator(values.command)] = _setting(
        "Checks", "COMMAND", "Run the forward pass through this, as in 'srun --gres=gpu:1'."
    )
    check_timeout: Annotated[Duration, Field(gt=0)] = _setting(
        "Checks", "TIME", "Give up on a forward pass after this long.", 1800
    )
    check_memory: Annotated[int | None, BeforeValidator(values.size), Field(gt=0)] = _setting(
        "Checks", "SIZE", "Run a model that is larger than this layer by layer."
    )

    checkpoints: Annotated[tuple[str, ...], BeforeValidator(values.patterns)] = _setting(
        "Files", "PATTERN", "Take only these files or folders as checkpoints, as in 'net_*_{step}.pt'.", ()
    )
    exclude: Texts = _setting("Files", "GLOB", "Leave out these files or folders.", ())
    attach: Texts = _setting("Files", "GLOB", "Send these logs or records along with the run.", ())
    weights_only: bool = _setting("Files", "", "Leave out optimizer state.", False)
    pack: Annotated[bool | None, BeforeValidator(values.switch)] = _setting(
        "Files", "[off]", "Store tensors losslessly in fewer bytes. The run remembers this."
    )
    ready_when: Annotated[tuple[str, ...], BeforeValidator(values.conditions)] = _setting(
        "Files", "FILE[:KEY=VALUE]", "What marks a finished save.", ()
    )
    settle: Annotated[float | None, BeforeValidator(values.duration)] = _setting(
        "Files", "TIME", "How long a checkpoint must stay unchanged. Default: 5s, or 30s in an unknown layout."
    )
    node: Annotated[Node | None, BeforeValidator(values.node)] = _setting(
        "Files", "K/N|auto", "This node holds part K (from 0) of N."
    )
    label: Annotated[dict[str, str], BeforeValidator(values.labels)] = _setting(
        "Files", "KEY=VALUE", "Add this to the run's receipt.", {}
    )
    started_from: Annotated[Path | None, BeforeValidator(values.path)] = _setting(
        "Files", "FOLDER", "The pulled checkpoint that the run began from, for its receipt."
    )
    public: bool = _setting("Files", "", "Make a missing repo or bucket public.", False)
    allow_secrets: bool = _setting("Files", "", "Send files that hold a secret, if DEST is not public.", False)

    delete_local: bool = _setting(
        "This machine", "", "Delete local checkpoints that are stored and good, or replaced.", False
    )
    on_good: Annotated[str | None, BeforeValidator(values.command)] = _setting(
        "This machine", "COMMAND", "Run this for each new good checkpoint, which CKPTSYNC_PATH names."
    )
    on_bad: Annotated[str | None, BeforeValidator(values.command)] = _setting(
        "This machine", "COMMAND", "Run this when a save is rejected, or is the second suspect in a row."
    )
    on_good_timeout: Annotated[Duration, Field(gt=0)] = _setting(
        "This machine", "TIME", "End either command after this long. Default: 30m.", 1800
    )
    spool: Annotated[Path | None, BeforeValidator(values.path)] = _setting(
        "This machine", "FOLDER", "Where checkpoints are pinned until they are checked."
    )
    spool_max: Size = _setting("This machine", "SIZE", "The spool's cap. Default: a quarter of its disk.")
    min_free: Size = _setting("This machine", "SIZE", "The disk space to leave free. Default: two checkpoints.")
    transfer_memory: Annotated[int, BeforeValidator(values.size)] = _setting(
        "This machine",
        "SIZE",
        "A cap on memory for all transfers together. Default: 1GB, or 2GB where that is faster.",
        1_000_000_000,
    )
    max_rate: Annotated[int | None, BeforeValidator(values.rate)] = _setting(
        "This machine", "SIZE", "The most bytes a second in each direction, for all runs together."
    )

    poll: Annotated[Duration, Field(gt=0)] = _setting(
        "Daemon", "TIME", "Scan this often even when no file event comes.", 5
    )
    behind: Duration = _setting("Daemon", "TIME", "A run is behind once a checkpoint has waited this long.", 3600)
    stalled: Annotated[float | None, BeforeValidator(values.duration), Field(gt=0)] = _setting(
        "Daemon", "TIME", "A run has stalled after this long without a save, and its trainer is restarted."
    )

    @classmethod
    def public_names(cls) -> dict[str, str]:
        """By field, the name that people use."""
        return {name: field.alias or name for name, field in cls.model_fields.items()}

    @property
    def memory_cap(self) -> int:
        """Unless a cap is given, a link that takes many connections to fill gets the memory for them."""
        return self.transfer_memory * (1 if "transfer_memory" in self.model_fields_set else 2)

    @property
    def leads(self) -> bool:
        """Whether this is the only node or the first of several."""
        return not (self.node and self.node.rank)


class Service(_Schema):
    """What a daemon's runs share."""

    resume: bool = _setting("Trainer", "", "First put the newest checkpoint in SOURCE, and in CKPTSYNC_RESUME.", False)
    restarts: Annotated[int | None, Field(ge=0)] = _setting(
        "Trainer", "N", "Start the trainer again up to N times, counted afresh after each new good checkpoint."
    )
    if_bad: Literal["continue", "stop", "rollback"] = _setting(
        "Trainer", "continue|stop|rollback", "What to do with a trainer whose saves have gone bad.", "continue"
    )
    grace: Duration = _setting("Daemon", "TIME", "After SIGTERM, spend this long on what is left to send.", 25)
    prometheus: Annotated[tuple[str, int] | None, BeforeValidator(values.address)] = _setting(
        "Daemon", "[HOST:]PORT", "Serve metrics here, on loopback unless HOST is given."
    )
    # It has no flag, since every user of a machine can read a command line.
    webhook: Annotated[SecretStr | None, BeforeValidator(values.url)] = None


@dataclass(frozen=True)
class Config:
    """All that a config file and the flags say."""

    runs: tuple[Settings, ...]
    service: Service
