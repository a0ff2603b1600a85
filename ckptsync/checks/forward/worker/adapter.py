"""Loads a PEFT adapter on its base model. Whatever is wrong with the base is not the checkpoint's fault."""

import re
from typing import Any

import peft
import transformers

from . import keys
from .pretrained import from_pretrained, model_class
from .protocol import USE_LOADER, Request, Skipped

TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
PREFIX = "base_model.model."


def load(request: Request) -> Any:
    config = peft.PeftConfig.from_pretrained(request.folder)
    config.inference_mode = True
    stored = peft.load_peft_weights(request.folder, device="cpu")
    base, untrained = _load_base(config, stored, request.trust_remote_code)
    base_names = {PREFIX + name for name in base.state_dict()}
    model = peft.get_peft_model(base, config)

    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    missing = expected.keys() - stored.keys()
    keys.require_present(missing, stored.keys() - expected.keys(), renamed=not expected.keys() & stored.keys())
    for name, tensor in expected.items():
        # AdaLoRA prunes its ranks, and resizes the model as it loads.
        if stored[name].shape != tensor.shape and config.peft_type != "ADALORA":
            if name in base_names:
                raise Skipped(f"its {name} does not fit the base model; {USE_LOADER}")
            raise keys.misshapen(name, stored[name].shape, tensor.shape)
    if random := [name for name in untrained if PREFIX + name not in stored]:
        raise Skipped(f"neither the adapter nor its base has {min(random)}; add it to modules_to_save")
    peft.set_peft_model_state_dict(model, stored)
    return model


def _load_base(config: Any, stored: dict[str, Any], trust: bool) -> tuple[Any, set[str]]:
    """The base model as the trainer shaped it, and the names of the tensors that its files do not supply."""
    source = config.base_model_name_or_path
    if not source:
        raise Skipped(f"the adapter names no base model; {USE_LOADER}")
    settings = {"revision": config.revision}
    try:
        if transformers.PretrainedConfig.get_config_dict(source, **settings)[0].get("auto_map") and not trust:
            raise Skipped("the adapter's base model brings its own code; give --trust-remote-code to run it")
        if config.task_type in TASKS:
            cls = getattr(transformers, TASKS[config.task_type])
        else:
            base_config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust, **settings)
            cls = model_class(base_config, (config.auto_mapping or {}).get("base_model_class"))
        # An adapter records neither the number of labels nor added tokens, but its tensors show both.
        if labels := _rows(stored, r"(classifier(\.out_proj)?|score)\.weight"):
            settings["num_labels"] = labels
        base, info = from_pretrained(cls, source, trust, **settings)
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


def _rows(stored: dict[str, Any], pattern: str) -> int | None:
    return next((len(tensor) for name, tensor in stored.items() if re.fullmatch(PREFIX + pattern, name)), None)
