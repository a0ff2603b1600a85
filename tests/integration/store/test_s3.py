"""What is particular to S3: keys, profiles, buckets, and other clients."""

import os
import subprocess
from pathlib import Path

import places
import pytest
from s3_server import BUCKET, KEY, SECRET, Proxy
from support import cli, contents, listed, pulled, push, save, start, tensors, until

import ckptsync

pytestmark = pytest.mark.anywhere

NO_VARIABLES = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_REGION"), "")


@pytest.fixture
def there(s3, hub):
    return s3.new_prefix()


@pytest.mark.parametrize(
    ("changed", "code", "said"),
    [
        ({"AWS_ACCESS_KEY_ID": "WRONGKEYID123456"}, 6, "refuses the keys"),
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}, 6, "refuses the keys"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, 6, "no keys"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_PROFILE": "none"}, 6, "profile (none)"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, 5, "Cannot reach S3"),
        ({"AWS_ENDPOINT_URL": f"http://{KEY}:{SECRET}@127.0.0.1:1"}, 6, "not a plain URL"),
        ({"bucket": "no-such-bucket"}, 6, "no bucket no-such-bucket"),
    ],
)
def test_what_is_in_the_way_is_never_no_checkpoint_and_shows_no_key(there, s3, out, changed, code, said):
    dest = there.replace(BUCKET, changed.get("bucket", BUCKET))
    save(out, 1)
    for command in (("resume", dest, out.with_name("new")), ("push", out, dest, "--settle", 0)):
        done = cli(*command, code=code, env=changed)
        assert said in done.stderr and not any(key in done.stderr + done.stdout for key in (KEY, SECRET, "WRONGKEY"))
    assert [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"] if "no-such" in bucket["Name"]] == []


def test_an_empty_prefix_is_no_checkpoint(there, out):
    cli("resume", there, out, code=3)


def test_a_profile_gives_the_keys_and_the_endpoint(there, s3, out, tmp_path):
    (tmp_path / "config").write_text(f"[profile lab]\nendpoint_url = {s3.env['AWS_ENDPOINT_URL']}\n")
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    files = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys")}
    cli("push", save(out, 1), there, "--settle", 0, env=NO_VARIABLES | files | {"AWS_PROFILE": "lab"})
    assert pulled(there) == contents(out / "checkpoint-1")


def test_the_keys_reach_no_check_no_record_and_no_unit(there, out, tmp_path, passing):
    Path(passing["check_python"]).write_text(
        f"""#!/bin/sh\nenv > {tmp_path}/env; read r; echo '{{"outcome": "passed"}}'"""
    )
    (save(out, 1) / "launch.txt").write_text(f"upload with {SECRET}")
    (out / "checkpoint-1/trainer_state.json").touch()
    assert "holds an S3 key" in str(push(out, there, label={"cmd": f"train {SECRET}"}, **passing).notes)
    stored = b"".join(places.read(there, places.prefix_of(there) + path) for path in places.sizes(there)).decode(
        "latin-1"
    )
    cli("units", "--output", tmp_path / "units")
    public = "".join(path.read_text() for path in (tmp_path / "units").glob("*.service"))
    assert not any(key in text for key in (KEY, SECRET) for text in (stored, (tmp_path / "env").read_text(), public))
    assert "AWS_ENDPOINT_URL" in public and SECRET in (tmp_path / "units/ckptsync.env").read_text()


def test_another_client_restores_a_checkpoint(there, out, tmp_path):
    push(folder := save(out, 1, size=20_000_000), there)
    key = ckptsync.list_checkpoints(there)[0].path
    command = [
        "s5cmd",
        "--endpoint-url",
        os.environ["AWS_ENDPOINT_URL"],
        "cp",
        f"s3://{BUCKET}/{key}/*",
        f"{tmp_path}/back/",
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    assert contents(tmp_path / "back") == contents(folder)


def test_a_part_that_fails_is_sent_again_by_itself(there, s3, out, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "20")
    with Proxy(s3) as proxy:
        faults = iter([503, "reset"])
        proxy.fault = lambda line: next(faults, None) if "partNumber=2" in line else None
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        push(folder := save(out, 1, size=20_000_000, optimizer=False), there)
        assert pulled(there) == contents(folder)
    assert [sum(f"partNumber={n}" in line for line in proxy.log) for n in (1, 2, 3)] == [1, 3, 1]


def test_the_parts_of_a_copy_that_was_killed_are_freed(there, s3, out, tmp_path):
    push(save(out, 1, size=20_000_000, optimizer=False), archive := tmp_path / "archive")
    key = f"{places.prefix_of(there)}{Path(ckptsync.list_checkpoints(archive)[0].path).name}/model.safetensors"
    copying = start(["copy", archive, there, "--max-rate", "5MB"], 1, 2)
    until(lambda: s3.unfinished_uploads(key))
    copying.kill()
    copying.wait()
    ckptsync.copy(archive, there)
    assert (listed(there), s3.unfinished_uploads(key)) == ([(1, "intact")], [])


def test_a_shard_too_large_for_one_copy_is_joined_in_parts(there, tmp_path, node_push):
    for node, size in enumerate((280_000_000, 40_000)):
        tensors(tmp_path / f"node{node}/step-1/model-rank{node}.safetensors", node, size)
    for node in (0, 1):
        node_push(tmp_path / f"node{node}", there, node)
    [receipt] = ckptsync.receipt(there)["checkpoints"]
    assert listed(there) == [(1, "intact")] and receipt["verdict"]["read_back"]["bytes"] == receipt["bytes"]
    assert not [path for path in places.sizes(there) if "parts" in path or path.endswith(".intent")]


def test_a_bucket_with_versions_is_said_to_free_nothing(s3, hub, out):
    s3.client.create_bucket(Bucket="versioned")
    s3.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    push(save(out, 1), "s3://versioned", keep=1)
    pushed = push(save(out, 2), "s3://versioned")
    assert (pushed.removed, pushed.bytes_reclaimed) == (["checkpoint-1"], 0) and "versions" in pushed.history_kept
