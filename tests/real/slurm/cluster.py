"""A two-node SLURM and a loopback Hub in namespaces of their own, and the jobs that run there."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT, contents, until

HERE = Path(__file__).parent
NODES = ("n1", "n2")
# The network namespace is new, so every port is free.
HUB_PORT = 8000
PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "ip": "iproute2",
    "unshare": "util-linux",
}
NAMESPACES = ("unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A requeued job waits for cred_expire, so with an hour it starts only when a test releases it.
AuthInfo=socket={folder}/munge.socket,cred_expire=3600
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
# This needs no cgroups. With proctrack/linuxproc an orphan outlives its job, which would hide a lost last save.
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
# The nodes claim more cores than the machine may have, so that jobs run side by side.
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=8
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=8
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


def what_is_missing():
    """One sentence, or None if a cluster can run here."""
    if os.geteuid() != 0:
        return "The SLURM tests make namespaces and mounts; run them as root."
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program, path=PATH)]:
        return f"The SLURM tests need more packages; run `apt-get install {' '.join(missing)}`."
    if refusal := subprocess.run([*NAMESPACES, "true"], capture_output=True, text=True).stderr.strip():
        return f"The SLURM tests cannot make namespaces here ({refusal}); run them in a VM or a privileged container."
    return None


def documented_scripts():
    """The job scripts of docs/clusters.md: for one node, and for two with a shared folder and with their own."""
    return re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/clusters.md").read_text(), re.MULTILINE | re.DOTALL)


class Cluster:
    """A context manager. The nodes share every folder but /local, which is `disks[node]` from outside."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # A short path, since SLURM's sockets go in here.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
            self.disks = {node: self.folder / "disks" / node for node in NODES}
            self._env = self._users_environment()
            (self.folder / "slurm.conf").write_text(CONFIG.format(folder=self.folder))
            if not (mount_point := Path("/local")).exists():
                mount_point.mkdir()
                stack.callback(mount_point.rmdir)
            command = [*NAMESPACES, "bash", HERE / "cluster.sh", str(HUB_PORT)]
            self._process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, cwd=self.folder, env=self._env)
            )
            try:
                until(self._is_up)
            except AssertionError as error:
                raise AssertionError(f"SLURM did not start.\n{self.logs()}") from error
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, *command, cwd="/", env=None):
        """Runs a command as on the login node, and returns what it printed."""
        # In the cluster's process namespace too, so that no child of the command outlasts the cluster.
        pids = f"--pid=/proc/{self._process.pid}/ns/pid_for_children"
        enter = "nsenter", f"--target={self._process.pid}", "--net", "--uts", "--mount", pids
        inside = [*enter, "env", f"--chdir={cwd}", *map(str, command)]
        done = subprocess.run(inside, env=self._env | (env or {}), capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def listed(self, dest):
        rows = json.loads(self.run("ckptsync", "list", dest, "--json"))["checkpoints"]
        return [(row["step"], row["status"]) for row in rows]

    def pulled(self, dest):
        with tempfile.TemporaryDirectory() as scratch:
            self.run("ckptsync", "pull", dest, Path(scratch, "pulled"))
            return contents(Path(scratch, "pulled"))

    def logs(self):
        return "".join(f"--- {log.name}\n{log.read_text()[-1500:]}" for log in sorted(self.folder.glob("*.log")))

    def _is_up(self):
        assert self._process.poll() is None
        # Before there is a log, the namespaces may not exist yet.
        if not ((hub_log := self.folder / "hub.log").exists() and "http://" in hub_log.read_text()):
            return False
        with contextlib.suppress(AssertionError):
            return self.run("sinfo", "--noheader", "--Node", "--format=%T").split() == ["idle"] * len(NODES)
        return False

    def _users_environment(self):
        """Without the other tests' short time limits and warm processes, or another cluster's settings."""
        dropped = ("CKPTSYNC_", "WARM_", "SLURM_", "SBATCH_", "SRUN_")
        return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
            "PATH": PATH,
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests/startup")]),
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "HF_ENDPOINT": f"http://127.0.0.1:{HUB_PORT}",
            "HF_HOME": str(self.folder / "huggingface"),
            "XDG_STATE_HOME": str(self.folder / "home/state"),
            "XDG_CONFIG_HOME": str(self.folder / "home/config"),
        }


class Job:
    """A submitted script, with `me/NAME` for its repo and train.py for its trainer."""

    def __init__(self, cluster, name, script, *options, last_step):
        self._cluster, self.dest = cluster, f"me/{name}"
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=cluster.folder))
        self.out = self.folder / "out"
        shutil.copy(HERE / "train.py", self.folder)
        (self.folder / "train.sh").write_text('#!/bin/sh\nexec python train.py /local/out "$SLURM_NODEID"\n')
        (self.folder / "train.sh").chmod(0o755)
        (self.folder / "job.sh").write_text(script.replace("me/run", self.dest))
        sbatch = "sbatch", "--parsable", "--output=job.log", "--open-mode=append", *options, "job.sh"
        self.id = cluster.run(*sbatch, cwd=self.folder, env={"LAST_STEP": str(last_step)}).strip()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self._cluster.run("scontrol", "show", "job", self.id))[1]

    def noted(self, what, node=0):
        """The values that the trainer has noted under this name, over all of its starts."""
        notes = self.folder / f"notes-{node}.jsonl"
        lines = map(json.loads, notes.read_text().splitlines()) if notes.exists() else ()
        return [line[what] for line in lines if what in line]

    def wait_until_training(self, nodes=1):
        def is_training():
            return all(self.noted("saved", node) for node in range(nodes))

        until(lambda: is_training() or self.field("JobState") not in ("PENDING", "RUNNING"), 90)
        assert is_training()

    def wait(self):
        """Returns the state in which the job has ended."""
        until(lambda: self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING"), 150)
        return self.field("JobState")

    def wait_until_requeued(self):
        until(lambda: self.field("JobState") not in ("RUNNING", "COMPLETING"), 150)
        assert (self.field("JobState"), self.field("Restarts")) == ("PENDING", "1")

    def release(self):
        self._cluster.run("scontrol", "update", f"JobId={self.id}", "StartTime=now")

    def log(self):
        return "".join(log.read_text() for log in self.folder.glob("job.log"))
