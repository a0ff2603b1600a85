"""Reads the figures of a checkpoint that are no tensors: its counters, its tokenizer and its model's config."""

import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import Mapping

from ckptsync.formats import json_file, tree
from ckptsync.formats.contents import Scalar, optimizer_step
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.model.comparison import OPTIMIZER_STEP
from ckptsync.model.signs.state import CONFIG, SCHEDULER_STEP, TOKENIZER

_VOCABULARY_FILE = re.compile(r"tokenizer\.(json|model)|vocab\.(json|txt)|spiece\.model|sentencepiece\.bpe\.model")
_NAMES_A_MODEL = {"model_type", "peft_type", "_class_name"}
_NO_PART_OF_THE_MODEL = re.compile(
    r"version|name_or_path|use_cache|dtype|checkpointing|inference_mode|token_id|attn_implementation|auto_map|revision"
    r"|modules|architectures|problem_type|id2label|label2id|dropout|step|epoch|use_ema"
)
"""A trainer changes these as it goes, or writes them in any order."""


def counters(values: Mapping[str, Scalar]) -> dict[str, float]:
    """From the scalars of a torch file, which come shallowest first."""
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float) and 0 <= value < 1 << 62}
    scheduler = next((value for key, value in numbers.items() if key.rpartition(".")[2] == "last_epoch"), None)
    found = {OPTIMIZER_STEP: optimizer_step(values), SCHEDULER_STEP: scheduler}
    return {name: value for name, value in found.items() if value is not None}


def settings(file: File) -> dict[str, float]:
    """Checksums of a tokenizer's vocabulary, or of each value in a model's config. Any other file has none."""
    name = file.path.name
    with contextlib.suppress(Torn, Unsupported):
        if _VOCABULARY_FILE.fullmatch(name):
            return {f"{TOKENIZER} in {name}": _checksum(_vocabulary(file))}
        config = json_file.parse(file) if name in ("config.json", "adapter_config.json") else None
        if isinstance(config, dict) and _NAMES_A_MODEL & config.keys():
            values = ((key, value) for key, value in tree.leaves(config) if key.isascii() and key.isprintable())
            return {
                CONFIG + key[-80:]: _checksum(value) for key, value in values if not _NO_PART_OF_THE_MODEL.search(key)
            }
    return {}


def _vocabulary(file: File) -> object:
    """`tokenizer.json` also has the padding and truncation of whichever batch was encoded last."""
    if file.path.suffix != ".json":
        return hashlib.sha256(file.read(0, file.size, "its text")).hexdigest()
    match json_file.parse(file):
        case {"model": {"vocab": vocabulary}} | vocabulary:
            return vocabulary


def _checksum(value: object) -> int:
    is_whole = isinstance(value, float) and value.is_integer()
    return zlib.crc32(json.dumps(int(value) if is_whole else value, sort_keys=True).encode())  # type: ignore[call-overload]
