"""Looks at a destination and tampers with it behind ckptsync's back. A path is as `Checkpoint.path` gives it."""

import os
from pathlib import Path

from huggingface_hub import HfApi
from s3_server import BUCKET, client_for


def kind_of(dest):
    starts = {"/": "folder", "s3://": "s3", "hf://buckets/": "bucket"}
    return next((kind for start, kind in starts.items() if dest.startswith(start)), "repo")


def prefix_of(dest):
    """What a path inside the run begins with."""
    return {"folder": f"{dest}/", "s3": f"{dest.split('/', 3)[-1]}/", "bucket": "run/", "repo": ""}[kind_of(dest)]


def sizes(dest):
    """Of all its files, by their paths inside the run."""
    match kind_of(dest):
        case "folder":
            rows = {str(path): path.stat().st_size for path in Path(dest).rglob("*") if path.is_file()}
        case "s3":
            pages = _s3().get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix_of(dest))
            rows = {row["Key"]: row["Size"] for page in pages for row in page.get("Contents", ())}
        case "bucket":
            rows = {row.path: row.size for row in HfApi().list_bucket_tree("me/store", recursive=True)}
        case _:
            rows = {row.path: row.size for row in HfApi().list_repo_tree(dest, recursive=True) if hasattr(row, "size")}
    return {path.removeprefix(prefix_of(dest)): size for path, size in rows.items()}


def billed(hub, dest):
    return hub.stats()["stored"] if kind_of(dest) in ("repo", "bucket") else sum(sizes(dest).values())


def read(dest, path):
    """For a folder or S3."""
    return (
        Path(path).read_bytes()
        if kind_of(dest) == "folder"
        else _s3().get_object(Bucket=BUCKET, Key=path)["Body"].read()
    )


def write(dest, path, data):
    match kind_of(dest):
        case "folder":
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(data)
        case "s3":
            _s3().put_object(Bucket=BUCKET, Key=path, Body=data)
        case "bucket":
            HfApi().batch_bucket_files("me/store", add=[(data, path)])
        case _:
            HfApi().upload_file(path_or_fileobj=data, path_in_repo=path, repo_id=dest)


def damage(hub, dest, path):
    """Rot, which changes no listing. S3 cannot be made to show that, so there the file is replaced."""
    if kind_of(dest) in ("repo", "bucket"):
        hub.damage("buckets/me/store" if kind_of(dest) == "bucket" else dest, path)
        return
    before, data = Path(path).stat() if kind_of(dest) == "folder" else None, bytearray(read(dest, path))
    data[len(data) // 2] ^= 1
    write(dest, path, bytes(data))
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def purge(dest, path):
    """Deletes a file's bytes. In a repo its path stays listed."""
    match kind_of(dest):
        case "folder":
            Path(path).unlink()
        case "s3":
            _s3().delete_object(Bucket=BUCKET, Key=path)
        case "bucket":
            HfApi().batch_bucket_files("me/store", delete=[path])
        case _:
            sha256 = HfApi().get_paths_info(dest, [path])[0].lfs.sha256
            doomed = [file for file in HfApi().list_lfs_files(dest) if file.file_oid == sha256]
            HfApi().permanently_delete_lfs_files(dest, doomed, rewrite_history=False)


def _s3():
    return client_for(os.environ["AWS_ENDPOINT_URL"])
