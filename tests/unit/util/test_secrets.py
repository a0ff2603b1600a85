"""What counts as a secret in a text. All values are made up, and are put together so that no scanner minds them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsync.util.secrets import by_form, by_name, redacted

RANDOM, HEX = "q7Zp2Lm9Xc4Vb8Nn1Kd5Hs3Jf6Gt0Rw7Ye2Ua9Io", "0f3a9c1d" * 5

SECRETS = [
    ("train.py --hub_token {}", "hf_" + RANDOM[:34]),
    ("key: {}", "sk-" + RANDOM),
    ("key: {}", "sk-proj-" + RANDOM[:9] + "_-" + RANDOM[9:]),
    ("{} is in the log", "xoxb-" + "1234567890-" + RANDOM[:24]),
    ("clone with {}", "github_pat_" + RANDOM),
    ("id = {}", "AKIA" + "QZ7P2LM6XC4VB5NN"),
    ("aws_secret_access_key = {}", "/" + RANDOM[1:]),
    ("wandb_api_key: {}", HEX),
    ("wandb:\n  project: llm\n  key: {}\n", HEX),
    ("wandb login {}", HEX),
    ("db:\n  password: {}\n  port: 1", "hunter2"),
    ("password: {}\r\n", "123456"),
    ('{{"db_password":"{}"}}', "two words"),
    ('{{"config": "{{\\"password\\": \\"{}\\"}}"}}', "hunter2"),
    ("Namespace(lr=1, password='{}')", "hunter2"),
    ('["--password",\n  "{}"]', "hunter2"),
    ("run --api-key {} --lr 1", "made-up-key"),
    ("export OPENAI_API_KEY={}", "made-up-key"),
    ("storage: postgresql://optuna:{}@db:5432/study", "p@ss"),
    ("redis://:{}@cache", "hunter2"),
    ("neptune_token: {}", RANDOM),
    ("password: '{}'", "!QAZ2wsx(3"),
    ("password: {}\n", "$uperS3cret99"),
    ('{{"password": {}}}', "83749201"),
    ("db_pass={}", "hunter2"),
    ("wandb_api_key:\n  desc: null\n  value: {}\n", HEX),
    ("- name: DB_PASSWORD\n  value: {}\n", "hunter2"),
    ("- --password\n- {}\n", "hunter2"),
    ("password: >-\n  {}\n", "hunter2"),
    ('os.environ["WANDB_API_KEY"] = "{}"', HEX),
    ('api_key: str = "{}"', "made-up-key"),
    ('add_argument("--wandb_key", default="{}")', HEX),
    ('{{"cfg": "lr: 1\\npassword: {}\\nseed: 0"}}', "hunter2"),
    ("INFO api_key: {} lr: 0.1", RANDOM),
    ("  wandb_api_key ......... {}", HEX),
    ("\x1b[32mapi_key\x1b[0m | {} |", RANDOM),
    ("mysql://me:{}@db", "a/b"),
    ("k: |\n  -----BEGIN {}", "PRIVATE KEY-----\n  MIIE"),
    ("Authorization: Bearer {}", RANDOM),
]

HARMLESS = [
    '{"pad_token": "<|endoftext|>", "unk_token": "madeupword0000", "hub_token": "<HUB_TOKEN>"}',
    '{"password": 20370, "secret": 123456, "api_key": 7, "password=":9,"token:":1}',
    "use_auth_token: true\nhub_token: null\napi_key: ${oc.env:API_KEY}\npassword: ???\ntoken: sks",
    'client = OpenAI(api_key="YOUR_API_KEY"); login(password=password, token=os.environ["HF_TOKEN"])',
    "private_key: /etc/keys/job.pem\napi_key: OPENAI_API_KEY\npassword:\nnext: line",
    "He asked for the password: nobody knew. The secret: that he had none.",
    f"cache_key: {HEX}\ngit_commit: {HEX}\nrun: sk-learn-baseline-with-a-long-name-1",
    "http://localhost:8080/path@main and https://user:${PASSWORD}@host",
    "run --password --lr 1",
    f"api_key: null\ngit_commit: {HEX}\nforward_pass: fused\ncache_dir: /scratch/hf_{HEX}\naccess_token: tokens/hf.txt",
    '{"api_key": "not-needed", "labels": {"password": "B-PASSWORD"}, "hf_token": "hf_your_token_here"}',
    "load(use_auth_token=access_token, api_key=openai_api_key)",
    '{"password": {"type": "string"}, "f1_PASSWORD": 0.9341, "label2id": {"PASSWORD": "12"}}',
]


@pytest.mark.parametrize(("text", "secret"), SECRETS)
def test_a_secret_is_cut_out_and_nothing_else(text, secret):
    assert redacted(text.format(secret)) == text.format("<secret>")


@pytest.mark.parametrize("text", HARMLESS)
def test_what_only_looks_like_one_stays(text):
    assert redacted(text) == text


def test_no_weights_look_like_one():
    weights = np.random.default_rng(16).standard_normal(2_000_000, dtype="f4") * np.float32(0.001)
    assert not [*by_form(weights.tobytes()), *by_name(weights.tobytes())]


@settings(derandomize=True, max_examples=100)
@given(st.text(), st.sampled_from(SECRETS), st.text())
def test_other_lines_hide_none(before, case, after):
    text, secret = case
    assert redacted(f"{before}\n{text.format(secret)}\n{after}").count(secret) <= (before + after).count(secret)
