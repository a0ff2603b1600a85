"""No healthy model fails its forward pass."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .test_forward import DECODER, SMALL, TEXT, build, check, said

IMAGE = SMALL | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 128}
SEQ2SEQ |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 128}
WAVE = SMALL | {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 128}
VIT = IMAGE | {"model_type": "vit"}

ARCHITECTURES = {
    "GPT2LMHeadModel": GPT,
    "GPT2ForSequenceClassification": GPT,
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": DECODER,
    "MistralForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER,
    "Qwen3MoeForCausalLM": DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "Llama4ForCausalLM": DECODER | {"num_local_experts": 2, "intermediate_size_mlp": 32, "head_dim": 16},
    "Gemma2ForCausalLM": DECODER,
    "Phi3ForCausalLM": DECODER,
    "OPTForCausalLM": TEXT | {"ffn_dim": 32},
    "BloomForCausalLM": {"hidden_size": 32, "n_layer": 2, "n_head": 2, "vocab_size": 128},
    "MambaForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "BertForMultipleChoice": TEXT,
    "RobertaForSequenceClassification": TEXT | {"num_labels": 1},
    "ElectraForTokenClassification": TEXT,
    "DebertaV2ForQuestionAnswering": TEXT,
    "ModernBertModel": TEXT,
    "T5ForConditionalGeneration": T5,
    "T5EncoderModel": T5,
    "BartForSequenceClassification": SEQ2SEQ,
    "MarianMTModel": SEQ2SEQ,
    "ViTForImageClassification": IMAGE,
    "ViTMAEForPreTraining": IMAGE | {"decoder_hidden_size": 32, "decoder_num_hidden_layers": 1},
    "Dinov2Model": IMAGE,
    "SwinForImageClassification": {"image_size": 64, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]},
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "SegformerForSemanticSegmentation": {"hidden_sizes": [8, 8, 10, 8], "decoder_hidden_size": 8},
    "VideoMAEForVideoClassification": IMAGE | {"num_frames": 4},
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGE},
    "SiglipModel": {"text_config": TEXT, "vision_config": IMAGE},
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": IMAGE, "image_token_index": 127},
    "VisionEncoderDecoderModel": {"encoder": VIT, "decoder": GPT | {"model_type": "gpt2", "add_cross_attention": True}},
    "WhisperForConditionalGeneration": SEQ2SEQ | {"max_source_positions": 20},
    "Wav2Vec2ForCTC": WAVE,
    "HubertForSequenceClassification": WAVE,
    "ASTForAudioClassification": SMALL | {"max_length": 32, "num_mel_bins": 32},
    "Speech2TextForConditionalGeneration": SEQ2SEQ | {"conv_channels": 16},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_on_the_simulated_gpu_and_the_cpu(tmp_path, name):
    build(name, **ARCHITECTURES[name]).save_pretrained(tmp_path)
    whole, streamed = check(tmp_path, gpu=True), check(tmp_path, memory=4000, gpu=True)
    assert (said(whole), whole.model, whole.layer_by_layer) == ("passed", name, False)
    assert (said(streamed), streamed.layer_by_layer) == ("passed", True)
    assert streamed.peak_memory > 0
    assert said(check(tmp_path, memory=4000)) == "passed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration", "ViTForImageClassification"])
def test_half_precision(tmp_path, name, dtype):
    build(name, **ARCHITECTURES[name]).to(dtype).save_pretrained(tmp_path)
    assert said(check(tmp_path)) == "passed"


DOWNLOAD = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["config.json", "model.safetensors"]))
"""


@pytest.mark.published
@pytest.mark.parametrize("repo", ["distilbert/distilgpt2", "google-t5/t5-small", "facebook/dinov2-small"])
def test_published_models(repo, outside_env):
    fetched = subprocess.run([sys.executable, "-c", DOWNLOAD, repo], env=outside_env, capture_output=True, text=True)
    if fetched.returncode:
        pytest.skip(f"{repo} cannot be downloaded")
    assert said(check(Path(fetched.stdout.strip()))) == "passed"
