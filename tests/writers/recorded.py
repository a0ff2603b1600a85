"""Records `tests/fixtures/recorded`, with trainers that cannot be installed beside the tests' own packages.

recorded.py zero        needs DeepSpeed, which compiles an extension, and DS_ACCELERATOR=cpu
recorded.py adapters    needs transformers 4.57 and PEFT 0.17
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

FOLDER = Path(__file__).parents[1] / "fixtures/recorded"
TOKENS = torch.arange(3, 19)[None]
SMALL = {"hidden_size": 16, "intermediate_size": 18, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SMALL | {"num_key_value_heads": 2, "vocab_size": 33, "head_dim": 8}
GEMMA = {"text_config": DECODER, "vision_config": SMALL | {"image_size": 16, "patch_size": 8}, "mm_tokens_per_image": 4}
BASES = {
    "Qwen3MoeForCausalLM": DECODER | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 2, "intermediate_size": 8},
    "Gemma3ForConditionalGeneration": GEMMA,
}


def base(name):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**BASES[name]))


def record_adapters():
    import peft

    for name in BASES:
        projections = (
            ["q_proj", "w1", "w2", "w3"] if "Mixtral" in name else ["q_proj", "gate_proj", "up_proj", "down_proj"]
        )
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=projections, init_lora_weights=False)
        peft.get_peft_model(base(name), config).save_pretrained(FOLDER / name)
        (FOLDER / name / "README.md").unlink()


def record_zero():
    """Two ranks train a Llama with a tied head and a frozen norm, and leave its logits as a reference."""
    store, rank = tempfile.mkdtemp(), int(os.fork() == 0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    import deepspeed

    import ckptsync

    torch.distributed.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=2)
    for stage in (2, 3):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, tie_word_embeddings=True))
        model.model.norm.weight.requires_grad = False
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [{"params": [parameter for parameter in trained if parameter.dim() == n]} for n in (2, 1)]
        settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        settings["zero_allow_untested_optimizer"] = True
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=settings)[0]
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        with torch.no_grad():
            logits = engine(TOKENS).logits
        engine.save_checkpoint(folder := FOLDER / f"zero{stage}")
        if not rank:
            # DeepSpeed copies scripts of its own into every checkpoint.
            for script in folder.glob("*.py"):
                script.unlink()
            model.config.architectures = ["LlamaForCausalLM"]
            model.config.save_pretrained(folder)
            ckptsync.save_reference(folder, TOKENS, logits)
    if not rank:
        os.wait()
        shutil.rmtree(store)
    os._exit(0)


if __name__ == "__main__":
    {"zero": record_zero, "adapters": record_adapters}[sys.argv[1]]()
