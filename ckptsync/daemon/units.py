"""The systemd units, written out for one install. Those in systemd/ come from here."""

import re
from collections.abc import Sequence

_SHARED = """\
# The trainer comes first.
Nice=10
IOSchedulingClass=best-effort
IOSchedulingPriority=7
OOMScoreAdjust=500
{credential}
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
Description=Checkpoints to the Hugging Face Hub{whose}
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
# Only the daemon gets SIGTERM, so that its transfer can go on through the grace time. Raise this with `grace`.
KillMode=mixed
TimeoutStopSec=60
# A check that runs out of memory must not take the daemon with it.
OOMPolicy=continue
{shared}
[Install]
WantedBy={target}
"""

_PRUNE = """\
[Unit]
Description=Prune checkpoints on the Hugging Face Hub{whose}
{network}
[Service]
Type=oneshot
{user}ExecStart={program} prune --config {config}
# Exit 3 means that there is no checkpoint yet.
SuccessExitStatus=3
{shared}"""

_TIMER = """\
[Unit]
Description=Prune checkpoints on the Hugging Face Hub every hour{whose}

[Timer]
OnCalendar=hourly
RandomizedDelaySec=15min
Persistent=true

[Install]
WantedBy=timers.target
"""


def render(program: Sequence[str], config: str | None, token_file: str | None, *, system: bool) -> dict[str, str]:
    """By file name. A system unit is a template whose instance is the trainer's user."""
    default = "/etc/ckptsync/%i" if system else "%h/.config/ckptsync/config"
    credential = f"LoadCredential=hf_token:{token_file.replace('%', '%%') if token_file else default + '.token'}\n"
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
        "shared": _SHARED.format(credential=credential, system_hardening=_SYSTEM_HARDENING if system else ""),
        "target": "multi-user.target" if system else "default.target",
    }
    at = "@" if system else ""
    files = {
        f"ckptsync{at}.service": _DAEMON,
        f"ckptsync-prune{at}.service": _PRUNE,
        f"ckptsync-prune{at}.timer": _TIMER,
    }
    return {name: template.format(**fields) for name, template in files.items()}


def _word(text: str) -> str:
    """One argument of a command line, with nothing in it that systemd would expand."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n").replace("%", "%%").replace("$", "$$")
    return escaped if re.fullmatch(r"[\w./@+-]+", text) else f'"{escaped}"'
