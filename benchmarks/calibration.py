"""python -m benchmarks.calibration [PATTERN ...]: what --keep 2 does with healthy and ruined runs.

Each save is pushed to a loopback Hub as it is made, with no forward pass. Of a save, S means suspect, R rejected, w
warned of, and . silent.
"""

import argparse
import fnmatch
import os
import tempfile
import warnings
from pathlib import Path

from ckptsync.testing import LoopbackHub

CHANGE_OF_REGIME = (
    *("prune_*", "qat_*", "relora_*", "lora_merged_*", "new_head_*", "new_tokens", "curriculum_*", "reshard_*"),
    *("resume_with_*", "*_resets", "*_resampling", "splatting*", "embeddings_evicted", "gradual_unfreezing"),
)
"""The healthy runs that do something on purpose which a fault could do too. A fallback is right for them."""


def measure(case, run):
    """Pushes after each save. Returns a letter for each, what is stored at the end, and what is amiss with that."""
    import ckptsync

    dest, saves, letters = f"me/{run.name}", [], ""
    for step in case(run):
        try:
            ckptsync.push(run, dest, keep=2, settle=0, device="none")
        except ckptsync.BadCheckpoint as error:
            if not error.result:
                raise
        saves.append(new := next(c for c in ckptsync.list_checkpoints(dest) if c.step == step))
        letters += {"suspect": "S", "rejected": "R"}.get(new.status, "w" if "warning" in (new.reason or "") else ".")
    stored = ckptsync.list_checkpoints(dest)
    healthy = next((save for save in saves if save.step == getattr(case, "last_healthy", None)), None)
    resumable = [save for save in saves if save.resumable or save.status == "suspect"] or saves
    try:
        with tempfile.TemporaryDirectory() as empty:
            resumes = Path(ckptsync.resume(dest, empty)).name
    except ckptsync.BadCheckpoint:
        resumes = None
    return {
        "letters": letters,
        "stored": [checkpoint.step for checkpoint in stored],
        "is_set_back": resumes != Path(resumable[-1].path).name,
        "has_a_fallback": any(checkpoint.fallback for checkpoint in stored),
        "is_lost": bool(healthy) and healthy.digest not in {checkpoint.digest for checkpoint in stored},
        "reason": next((save.reason for save, letter in zip(saves, letters, strict=True) if letter != "."), None),
    }


def main(patterns, scratch):
    from benchmarks.training import changes, healthy, kit, ordinary, ruined  # noqa: F401 (they register their cases)

    found = {}
    for name, case in (kit.HEALTHY | kit.RUINED).items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            (run := scratch / name).mkdir()
            found[name] = one = measure(case, run)
            flags = " ".join(key for key, value in one.items() if value is True)
            print(f"{name:38} {one['letters']:14} {one['stored']} {flags}", flush=True)
            if one["reason"]:
                print(f"    {one['reason'].partition('; ')[0]}")
    good = [name for name in found if name in kit.HEALTHY]
    steady = [name for name in good if not any(fnmatch.fnmatch(name, pattern) for pattern in CHANGE_OF_REGIME)]
    usual = [name for name in good if kit.HEALTHY[name].__module__ == ordinary.__name__]
    print("\n| Runs | Of |\n|---|--:|")
    for words, names, test in (
        ("Healthy, and `resume` sets them back", good, lambda one: one["is_set_back"]),
        ("Ruined, and their last healthy checkpoint is gone", found.keys() - good, lambda one: one["is_lost"]),
        (
            "Ordinary, with a warning or more than two stored",
            usual,
            lambda o: o["letters"].strip(".") or o["stored"][2:],
        ),
        ("Healthy with no change of regime, and ending with a fallback", steady, lambda one: one["has_a_fallback"]),
    ):
        hits = sorted(name for name in names if test(found[name]))
        print(f"| {words} | {len(hits)} of {len(names)} |", *hits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of cases")
    warnings.simplefilter("ignore")
    with LoopbackHub() as hub, tempfile.TemporaryDirectory() as folder:
        env = hub.env(Path(folder, ".home")) | {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        os.environ.clear()
        os.environ.update(env)
        main(parser.parse_args().patterns, Path(folder))
