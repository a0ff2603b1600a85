"""Which class loads a saved model, going by its configs."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ckptsync.formats.file import Torn
from ckptsync.formats.json_file import read_fields
from ckptsync.model.manifest import Loader

_HEADS = r"For(CausalLM|MaskedLM|(Sequence|Token|Image)Classification|QuestionAnswering)$"
_PEFT_TASKS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
}


def loader_in(folder: Path, names: Collection[str]) -> Loader | None:
    """`None` unless these files are a model that `from_pretrained` takes. Only the configs need to be there."""

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in names)

    def config(name: str) -> dict[str, Any]:
        return read_fields(folder / name)

    # A name that is no class's must not get into a snippet, and `Loader` refuses it.
    with contextlib.suppress(OSError, Torn, ValueError, TypeError, AttributeError, LookupError):
        if has(r"adapter_config\.json") and has(r"adapter_model\.(safetensors|bin)"):
            return _of_an_adapter(config("adapter_config.json"))
        if has(r"model_index\.json"):
            return Loader(library="diffusers", name="DiffusionPipeline")
        if has(r"config\.json") and has(r"diffusion_pytorch_model\.(safetensors|bin)(\.index\.json)?"):
            return Loader(library="diffusers", name=config("config.json")["_class_name"])
        if has(r"config\.json") and has(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"):
            return _of_a_model(config("config.json"), has_code=has(r"(?!zero_to_)[^/]*\.py"))
    return None


def _of_an_adapter(config: dict[str, Any]) -> Loader | None:
    if task := config.get("task_type"):
        return Loader(library="peft", name=f"AutoPeftModel{_PEFT_TASKS[task]}")
    return Loader(library="peft", name="AutoPeftModel") if config.get("auto_mapping") else None


def _of_a_model(config: dict[str, Any], *, has_code: bool) -> Loader | None:
    # FSDP2 renames the class of the model that it shards.
    name = (config.get("architectures") or [""])[0].removeprefix("FSDP")
    own = {auto: target for auto, target in (config.get("auto_map") or {}).items() if auto.startswith("AutoModel")}
    if own and (has_code or any("--" in target for target in own.values())):
        auto = max(own, key=lambda auto: (own[auto].endswith(f".{name}"), len(auto)))
        return Loader(library="transformers", name=auto, runs_its_code=True)
    if not config.get("model_type"):
        return None
    if head := re.search(_HEADS, name):
        return Loader(library="transformers", name=f"AutoModel{head[0]}")
    return Loader(
        library="transformers", name={"GPT2LMHeadModel": "AutoModelForCausalLM", "": "AutoModel"}.get(name, name)
    )
