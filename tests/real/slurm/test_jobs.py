"""The job scripts of docs/clusters.md, as they stand, under a real SLURM."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, contents, save

from . import train
from .cluster import Cluster, Job, documented_scripts, what_is_missing

ONE_NODE, AROUND_SRUN, TWO_NODES = documented_scripts()

LOADER = """
import pathlib, socket, torch
from safetensors.torch import load_file

def load(path, device):
    pathlib.Path(__file__).with_name("host").write_text(socket.gethostname())
    model = torch.nn.Linear(4, 1, bias=False)
    model.load_state_dict({"weight": load_file(path / "model.safetensors")["layer.weight"][None]})
    return model, torch.ones(1, 4)
"""


@pytest.fixture(scope="module")
def cluster():
    if problem := what_is_missing():
        pytest.fail(problem, pytrace=False)
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def timed_jobs(cluster):
    """The jobs that wait for SLURM's clock, which counts in minutes. They run while the other tests do."""
    jobs = {
        # The script asks for USR1 ten minutes before the limit.
        "warned": Job(cluster, "warned", ONE_NODE, "--time=11", last_step=3),
        # A signal that nothing heeds takes the place of USR1, so that the job runs into its limit.
        "timed-out": Job(cluster, "timed-out", ONE_NODE, "--time=1", "--signal=B:URG@1", last_step=3),
    }
    for job in jobs.values():
        job.wait_until_training()
    return jobs


@pytest.fixture
def submit(cluster, timed_jobs):
    """Submits a job, and cancels it with the test. A test that fails shows the logs."""
    jobs = []

    def submit(name, script, last_step):
        jobs.append(Job(cluster, name, script, last_step=last_step))
        return jobs[-1]

    yield submit
    for job in jobs:
        cluster.run("scancel", "--quiet", job.id)
        job.wait()
        print(f"--- {job.dest}\n{job.log()}")
    print(cluster.logs())


@pytest.fixture
def saved(tmp_path):
    """Makes a folder with what the trainer saves at this step, on one node or on the given ones."""

    def saved(step, *nodes):
        out = tmp_path / "-".join(map(str, ["saved", *nodes]))
        for node in nodes or [None]:
            train.save(out, step, node)
        return out / f"checkpoint-{step}"

    return saved


def empty_disks(cluster):
    for disk in cluster.disks.values():
        for folder in disk.iterdir():
            shutil.rmtree(folder)


def test_a_job_that_ends_by_itself_stores_its_save(cluster, submit, saved):
    job = submit("ended", ONE_NODE, last_step=1)
    assert job.wait() == "COMPLETED"
    assert cluster.listed(job.dest) == [(1, "intact")]
    assert cluster.pulled(job.dest) == contents(saved(1))


def test_scancel_keeps_the_last_save(cluster, submit, saved):
    job = submit("cancelled", ONE_NODE, last_step=3)
    job.wait_until_training()
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    assert job.noted("sigterms") == [1]
    assert cluster.listed(job.dest) == [(2, "intact"), (1, "intact")]
    assert cluster.pulled(job.dest) == contents(saved(2))


def test_the_example_with_exec_keeps_the_last_save_on_scancel(cluster, submit, out):
    cluster.run("ckptsync", "push", save(out, 0), "me/base", "--device", "none")
    config = """printf 'source = "out"\\ndest = "me/run"\\n' > ckptsync.toml\n"""
    script = (ROOT / "examples/runs/slurm-trajectory/job.sh").read_text().replace("\nexec ", f"\n{config}exec ")
    job = submit("example", script, last_step=3)
    job.wait_until_training()
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    assert job.noted("sigterms") == [1]
    assert cluster.listed(job.dest) == [(2, "intact"), (1, "intact")]


@pytest.mark.parametrize("disk", ["same", "new"])
def test_a_requeued_job_resumes_from_its_last_save(cluster, submit, saved, disk):
    job = submit(f"requeued-{disk}", ONE_NODE, last_step=3)
    job.wait_until_training()
    cluster.run("scontrol", "requeue", job.id)
    job.wait_until_requeued()
    assert job.noted("sigterms") == [1]
    assert cluster.listed(job.dest) == [(2, "intact"), (1, "intact")]

    if disk == "new":
        shutil.rmtree(job.out)
    job.release()
    assert job.wait() == "COMPLETED"
    assert job.noted("resumed_from") == [0, 2]
    assert job.noted("resumed_files")[-1] == train.hashes(saved(2))
    assert cluster.listed(job.dest) == [(3, "intact"), (2, "intact")]


def test_usr1_before_the_limit_requeues_and_resumes(cluster, timed_jobs, saved):
    job = timed_jobs["warned"]
    job.wait_until_requeued()
    assert job.noted("sigterms") == [1], job.log()
    assert cluster.listed(job.dest) == [(2, "intact"), (1, "intact")], job.log()

    shutil.rmtree(job.out)
    job.release()
    assert job.wait() == "COMPLETED", job.log()
    assert job.noted("resumed_from") == [0, 2]
    assert job.noted("resumed_files")[-1] == train.hashes(saved(2))
    assert cluster.listed(job.dest) == [(3, "intact"), (2, "intact")]


def test_one_watch_around_srun_rolls_all_tasks_back(cluster, submit):
    job = submit("rolled-back", AROUND_SRUN.replace("train.py", "train.py goes-bad"), last_step=2)
    assert job.wait() == "COMPLETED"
    assert [job.noted("resumed_from", node) for node in (0, 1)] == [[0, 1], [0, 1]]
    assert not any(Path(f"/proc/{job.noted('pid', node)[0]}").exists() for node in (0, 1))
    assert "rolled back" in job.log() and cluster.listed(job.dest) == [(2, "intact"), (1, "intact")]


def test_two_nodes_store_one_checkpoint(cluster, submit, saved):
    empty_disks(cluster)
    job = submit("two-ended", TWO_NODES, last_step=1)
    assert job.wait() == "COMPLETED"
    assert cluster.listed(job.dest) == [(1, "intact")]
    assert cluster.pulled(job.dest) == contents(saved(1, 0, 1))


def test_two_nodes_keep_the_last_save_on_scancel_and_resume_their_own_parts(cluster, submit, saved):
    empty_disks(cluster)
    job = submit("two-cancelled", TWO_NODES, last_step=3)
    job.wait_until_training(nodes=2)
    cluster.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    assert [job.noted("sigterms", node) for node in (0, 1)] == [[1], [1]]
    assert cluster.listed(job.dest)[0] == (2, "intact")
    assert cluster.pulled(job.dest) == contents(saved(2, 0, 1))

    empty_disks(cluster)
    job = submit("two-cancelled", TWO_NODES, last_step=3)
    assert job.wait() == "COMPLETED"
    for node in (0, 1):
        assert job.noted("resumed_from", node) == [2]
        assert job.noted("resumed_files", node) == [train.hashes(saved(2, node))]
    assert cluster.listed(job.dest) == [(3, "intact"), (2, "intact")]


def test_the_forward_pass_runs_on_a_node_through_srun(cluster, out, tmp_path):
    save(out, 1, size=16)
    (loader := tmp_path / "loader.py").write_text(LOADER)
    checks = "--loader", f"{loader}:load", "--check-launcher", "srun --nodelist=n2"
    cluster.run("ckptsync", "push", out, "me/launched", *checks)
    assert cluster.listed("me/launched") == [(1, "verified")]
    assert (tmp_path / "host").read_text() == "n2"


def test_the_time_limit_keeps_the_last_save(cluster, timed_jobs, saved):
    job = timed_jobs["timed-out"]
    assert job.wait() == "TIMEOUT", job.log()
    assert job.noted("sigterms") in ([1], [2]), job.log()
    assert cluster.listed(job.dest) == [(2, "intact"), (1, "intact")], job.log()
    assert cluster.pulled(job.dest) == contents(saved(2))
