"""Which files go with a model that lies among other things, and which never leave the machine."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ckptsync import formats
from ckptsync.source.discover import names

_RECORD = r"\.(json|ya?ml|toml|gin)"
_PROGRESS = re.compile(r"(.*[-_.])?(meta|metadata|state|step|progress)\.json")
_CONFIGURES = (
    "(model|train|run|exp|generation|token|adapter|lora|peft|quant|(pre|post|video_pre)?process|sentence|scheduler|ds"
    "|deepspeed|fsdp|vision|text|audio|open_clip|encoder|decoder|policy|infer)"
)
_BELONGS = re.compile(
    "|".join(
        [
            rf"({_CONFIGURES}\w*[-_.])?(config|configuration){_RECORD}",
            rf"(.*[-_.])?(params|hparams|hyperparams|args|plans|manifest|results|metrics){_RECORD}",
            rf"(.*[-_.])?(index|modules|stats|labels?|classes|id2label|normali[sz]er|(pre|post)?processor){_RECORD}",
            r"(labels|classes|merges|dict(\.\w+)?|(.*[-_.])?vocab.*)\.txt|.*vocab.*\.(json|bpe)|dataset\.json",
            r"(.*[-_.])?(tokenizer|spiece|sentencepiece|spm).*\.(json|model|pkl)|.*\.(tiktoken|spm|jinja|pb)|tekken\.json",
            r"(special_tokens_map|added_tokens|chat_template|config_sentence_transformers|.*\.weights)\.json",
            r"(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py",
            r"zero_to_fp32\.py|latest|checkpoint|done|_?success|\.metadata\.json",
            _PROGRESS.pattern,
        ]
    ),
    re.I,
)
_CREDENTIALS = re.compile(
    r"(.*/)?("
    r"\.(ssh|aws|gnupg|kube|docker|azure|huggingface)/.*"
    r"|[^/]*\.(env|p12|pfx|ppk|jks|kdbx)|\.env\.[^/]*|\.envrc|[._]netrc|\.(git-credentials|npmrc|pypirc|pgpass|s3cfg|boto)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|kubeconfig|kaggle\.json|rclone\.conf"
    r"|\.?([^/]*[-_])?(credentials|secrets?|api[-_]?keys?|passwords?)(\.(json|ya?ml|toml|txt|ini|pkl))?"
    r"|\.?((hf|hub|access|auth|api|wandb)[-_])?token(\.txt)?"
    r")",
    re.I,
)
_MOST_MODULES = 50


def is_credential(path: str) -> bool:
    return bool(_CREDENTIALS.fullmatch(path))


def records_progress(name: str) -> bool:
    """Whether it is a JSON file in which a trainer notes how far it has come."""
    return bool(_PROGRESS.fullmatch(name))


def is_a_models(name: str) -> bool:
    """Whether a trainer writes a file of this name beside its weights."""
    return bool(_BELONGS.fullmatch(name)) or name == "README.md"


def is_companion(name: str, weights: Collection[str]) -> bool:
    """Whether it is named after one of these files, as `model.safetensors.sha256` and `ckpt.index` are."""
    is_record = re.search(rf"({_RECORD}|\.(index|meta|sha256|md5|data)|_data)$", name)
    return bool(is_record) and any(name.startswith(f"{names.stem(other)}.") for other in weights)


def of_a_model(folder: Path, files: Collection[str], weights: Collection[str]) -> set[str]:
    """Those of a folder's other files that are needed to load its model, or that say how it was made."""
    chosen = {name for name in files if _BELONGS.fullmatch(name) or is_companion(name, weights)}
    if "README.md" in files and _text(folder / "README.md").startswith("---"):
        chosen.add("README.md")
    waiting = [name for name in chosen if name.endswith((".json", ".py"))]
    # Only a folder with something left over is worth reading.
    while waiting and not chosen.issuperset(files):
        named = set(_named_by(folder / waiting.pop())).intersection(files) - chosen
        chosen |= named
        waiting += [name for name in named if name.endswith(".py")][:_MOST_MODULES]
    return chosen


def _named_by(path: Path) -> Iterator[str]:
    """The files that a manifest lists, the modules in a config's `auto_map`, and those that a module imports."""
    if path.suffix == ".py":
        yield from (f"{module}.py" for module in re.findall(r"^\s*from \.(\w+) import", _text(path), re.M))
    elif path.name.endswith("config.json"):
        if "auto_map" in (text := _text(path)):
            yield from (f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', text.partition("auto_map")[2]))
    elif path.name in formats.FILE_LISTS:
        with contextlib.suppress(formats.Torn, OSError):
            yield from formats.inspect(path).needs


def _text(path: Path) -> str:
    """As much of its start as a config or a module may need."""
    with contextlib.suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(1 << 18)
    return ""
