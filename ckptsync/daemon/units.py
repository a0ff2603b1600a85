"""The systemd units, written out for one install. Those in systemd/ come from here."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptsync.errors import UsageError

_CARRIED = re.compile(
    r"HF_(HOME|ENDPOINT|TOKEN_PATH|HUB_CACHE|HUB_DISABLE_XET)|XDG_(CACHE|STATE)_HOME|SSL_CERT_(FILE|DIR)|PATH"
    r"|(?i:(https?|all|no)_proxy)|CKPTSYNC_\w+|AWS_\w+"
)
_SECRET = re.compile(r"CKPTSYNC_WEBHOOK|AWS_\w*(KEY|SECRET|TOKEN)\w*")
_TIME_TO_END = 35

_SHARED = """\
# The trainer comes first.
Nice=10
IOSchedulingClass=best-effort
IOSchedulingPriority=7
OOMScoreAdjust=500
{environment}{credential}
NoNewPrivileges=yes
LockPersonality=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
{system_hardening}\
# Left out on purpose:
#   PrivateDevices and ProtectClock hide the GPU, and MemoryDenyWriteExecute stops its compilers.
#   ProtectHome, DynamicUser and PrivateUsers keep the trainer's 0600 files from being read.
#   ProtectSystem=strict with ReadWritePaths, and PrivateTmp, put bind mounts between the source and
#   the spool, across which a hard link fails.
"""

_SYSTEM_HARDENING = """\
CapabilityBoundingSet=
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
# The GPU's kernel modules must be loaded already, as they are wherever a trainer runs.
ProtectKernelModules=yes
ProtectKernelTunables=yes
# A source or a spool under /usr or /etc would be read-only.
ProtectSystem=full
RestrictNamespaces=yes
"""

_DAEMON = """\
[Unit]
Description=Store and check checkpoints{whose}
{network}
[Service]
Type=notify
{user}ExecStart={program} watch --config {config}
ExecReload=kill -HUP $MAINPID
Restart=on-failure
RestartSec=10
# Exit 2 is a wrong config, which no restart repairs.
RestartPreventExitStatus=2
WatchdogSec=120
# Only the daemon gets SIGTERM, so that its transfer can go on through the grace time.
KillMode=mixed
# The config's `grace`, and time to end in order.
TimeoutStopSec={stop_timeout}
# A check that runs out of memory must not take the daemon with it.
OOMPolicy=continue
{shared}
[Install]
WantedBy={target}
"""

_PRUNE = """\
[Unit]
Description=Prune stored checkpoints{whose}
{network}
[Service]
Type=oneshot
{user}ExecStart={program} prune --config {config}
# Exit 3 means that there is no checkpoint yet.
SuccessExitStatus=3
{shared}"""

_TIMER = """\
[Unit]
Description=Prune stored checkpoints every hour{whose}

[Timer]
OnCalendar=hourly
RandomizedDelaySec=15min
Persistent=true

[Install]
WantedBy=timers.target
"""


class Environment(NamedTuple):
    """What a service needs of the shell's variables. Every user can read a unit, so secrets go into a file apart."""

    public: Mapping[str, str]
    secret: Mapping[str, str]

    @classmethod
    def of(cls, shell: Mapping[str, str], config: str) -> "Environment":
        """`config` is the file's text. A variable in there may hold anything, such as the webhook's URL."""
        named = set(re.findall(r"\$\{?(\w+)", config)) - {"HOME", "USER", "HF_TOKEN"}
        carried = {name: shell[name] for name in sorted(shell) if name in named or _CARRIED.fullmatch(name)}
        secret = {
            name: value
            for name, value in carried.items()
            if "@" in value or _SECRET.fullmatch(name) or not _CARRIED.fullmatch(name)
        }
        return cls({name: value for name, value in carried.items() if name not in secret}, secret)

    def secret_file(self) -> str:
        quoted = {name: re.sub(r'["\\$`]', r"\\\g<0>", _one_line(value, name)) for name, value in self.secret.items()}
        return "".join(f'{name}="{value}"\n' for name, value in quoted.items())


def render(
    program: Sequence[str],
    config: str | None,
    token_file: str | None,
    *,
    system: bool,
    grace: float = 25,
    variables: Mapping[str, str] | None = None,
    secret_file: str | None = None,
) -> dict[str, str]:
    """By file name. A system unit is a template whose instance is the trainer's user."""
    default = "/etc/ckptsync/%i" if system else "%h/.config/ckptsync/config"
    lines = [f"Environment={_quoted(f'{name}={_one_line(value, name)}')}" for name, value in (variables or {}).items()]
    lines += [f"EnvironmentFile={_path(secret_file)}"] if secret_file else []
    credential = f"LoadCredential=hf_token:{_path(token_file) if token_file else default + '.token'}\n"
    if not token_file:
        credential += (
            "# With no such file, the token is the one that `hf auth login` stored.\nSetCredential=hf_token:\\n\n"
        )
    fields = {
        "whose": " for %i" if system else "",
        "network": "Wants=network-online.target\nAfter=network-online.target remote-fs.target\n" if system else "",
        "user": "# The trainer's own user, since safetensors files are 0600.\nUser=%i\n" if system else "",
        "program": " ".join(map(_word, program)),
        "config": _word(config) if config else f"{default}.toml",
        "stop_timeout": math.ceil(grace) + _TIME_TO_END,
        "shared": _SHARED.format(
            environment="".join(f"{line}\n" for line in lines),
            credential=credential,
            system_hardening=_SYSTEM_HARDENING if system else "",
        ),
        "target": "multi-user.target" if system else "default.target",
    }
    at = "@" if system else ""
    files = {
        f"ckptsync{at}.service": _DAEMON,
        f"ckptsync-prune{at}.service": _PRUNE,
        f"ckptsync-prune{at}.timer": _TIMER,
    }
    return {name: template.format(**fields) for name, template in files.items()}


def _one_line(text: str, what: str) -> str:
    if not text.isprintable():
        raise UsageError(f"{what} holds a line break or another character that a unit cannot take; change it.")
    return text


def _path(text: str) -> str:
    """For a setting that has no quotes."""
    if text.endswith(("\\", " ")):
        raise UsageError(f"{text!r} ends with a character that a unit cannot take; rename it.")
    return _one_line(text, repr(text)).replace("%", "%%")


def _quoted(text: str) -> str:
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%"))


def _word(text: str) -> str:
    """One argument of a command line, with nothing in it that systemd would expand."""
    return text if re.fullmatch(r"[\w./@+-]+", text) else _quoted(_one_line(text, repr(text))).replace("$", "$$")
