"""Loads a PEFT adapter on its base model. Whatever is wrong with the base is not the checkpoint's fault."""

import re
from typing import Any

import peft
import transformers

from . import keys
from .pretrained import from_pretrained, model_class, read_config
from .protocol import USE_LOADER, Request, Skipped, Target

TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
PREFIX = "base_model.model."


def load(request: Request, target: Target) -> Any:
    folder = str(request.path(target))
    config = peft.PeftConfig.from_pretrained(folder)
    # Then what is trainable is just what the adapter must supply.
    config.inference_mode = False
    stored = peft.load_peft_weights(folder, device="cpu")
    base, untrained = _load_base(config, stored, request.trust_remote_code)
    base_names = {PREFIX + name for name in base.state_dict()}
    model = peft.get_peft_model(base, config)
    expected = {n: t.shape for n, t in peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()}
    # PEFT converts the keys of an adapter that an earlier transformers saved, so only its own loading can tell.
    try:
        not_loaded = set(peft.set_peft_model_state_dict(model, dict(stored)).missing_keys)
    except (KeyError, RuntimeError, ValueError):
        _blame(stored, expected, base_names)
        raise
    trainable = {name for name, tensor in model.named_parameters() if tensor.requires_grad}
    if not config.is_prompt_learning and (missing := trainable & not_loaded):
        _blame(stored, expected, base_names)
        raise Skipped(f"PEFT did not load {min(missing)}; name the trainer's Python with --check-python")
    if random := [name for name in untrained if PREFIX + name not in stored]:
        raise Skipped(f"neither the adapter nor its base has {min(random)}; add it to modules_to_save")
    return model


def _blame(stored: dict[str, Any], expected: dict[str, Any], base_names: set[str]) -> None:
    keys.require_present(expected.keys() - stored.keys(), stored.keys() - expected.keys() - base_names)
    for name, shape in expected.items():
        if stored[name].shape != shape and name in base_names:
            raise Skipped(f"its {name} does not fit the base model; {USE_LOADER}")
        if stored[name].shape != shape:
            raise keys.misshapen(name, stored[name].shape, shape)


def _load_base(config: Any, stored: dict[str, Any], trust: bool) -> tuple[Any, set[str]]:
    """The base model as the trainer shaped it, and the names of the tensors that its files do not supply."""
    source, revision = config.base_model_name_or_path, config.revision
    if not source:
        raise Skipped(f"the adapter names no base model; {USE_LOADER}")
    try:
        base_config, _ = read_config(source, trust, has_code=True, whose="the adapter's base model", revision=revision)
        # An adapter records neither the number of labels nor added tokens, but its tensors show both.
        if labels := _rows(stored, r"(classifier(\.out_proj)?|score)\.weight"):
            base_config.num_labels = labels
        base, info = from_pretrained(_base_class(config, base_config, stored), source, base_config, revision=revision)
    except OSError:
        # Its name may be a local path, so the reason leaves it out.
        raise Skipped(
            "the adapter's base model is neither here nor public; fetch it with `hf download`, or give a --loader"
        ) from None
    if base.main_input_name == "input_ids":
        embedding = base.get_input_embeddings()
        name = next(name for name, module in base.named_modules() if module is embedding)
        tokens = _rows(stored, rf"{re.escape(name)}(\.base_layer)?\.weight")
        if tokens and tokens != len(embedding.weight):
            base.resize_token_embeddings(tokens)
    mismatched = {entry if isinstance(entry, str) else entry[0] for entry in info["mismatched_keys"]}
    return base, info["missing_keys"] | mismatched


def _base_class(config: Any, base_config: Any, stored: dict[str, Any]) -> Any:
    """A multimodal model is trained as CAUSAL_LM too, and AutoModelForCausalLM would give only its text model."""
    is_multimodal = config.task_type == "CAUSAL_LM" and any(
        re.search(r"language_model|vis(ion|ual)", n) for n in stored
    )
    if config.task_type in TASKS and not is_multimodal:
        return getattr(transformers, TASKS[config.task_type])
    return model_class(base_config, (config.auto_mapping or {}).get("base_model_class"))


def _rows(stored: dict[str, Any], pattern: str) -> int | None:
    return next((len(tensor) for name, tensor in stored.items() if re.fullmatch(PREFIX + pattern, name)), None)
