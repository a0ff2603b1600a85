"""Finds tokens, keys and passwords in text: by their own form, or by the name that they are given under."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# In a pickle, a string follows its length, which may look like a letter.
_START = rb"(?:(?<![A-Za-z0-9])|(?<=\x8c.))"
_FORMS = [
    (kind, word, re.compile(pattern, re.DOTALL))
    for kind, word, pattern in (
        ("a Hub token", b"hf_", rb"hf_(?:oauth_|jwt_)?[A-Za-z0-9]{30}[\w.-]*"),
        ("a Hub token", b"api_org_", rb"api_org_[A-Za-z0-9]{30}\w*"),
        ("a private key", b"private key", rb"PRIVATE KEY[A-Z ]{0,8}-----(?:\r?\n|\\n)[\w+/]{2}[\w+/=\s\\]*"),
        ("an AWS key", b"akia", _START + rb"AKIA[A-Z2-7]{16}(?![A-Z0-9])"),
        ("a GitHub token", b"gh", _START + rb"gh[pousr]_[A-Za-z0-9]{30,}"),
        ("a GitHub token", b"github_pat_", rb"github_pat_\w{20,}"),
        ("a GitLab token", b"glpat-", rb"glpat-[\w-]{20,}"),
        ("an API key", b"sk-", _START + rb"sk-(?:(?:proj|ant|or|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9]{20,})"),
        ("a Google key", b"aiza", _START + rb"AIza[\w-]{35}(?![A-Z0-9+/=])"),
        ("a Slack token", b"xox", rb"xox[abeprs]-\d[\w-]{10,}"),
        ("a webhook's URL", b"hooks.slack.com/", rb"hooks\.slack\.com/\w+/T\w+/[\w/]{20,}"),
        ("a webhook's URL", b"/api/webhooks/", rb"/api/webhooks/\d+/[\w-]{30,}"),
        ("a W&B key", b"wandb_v1_", rb"wandb_v1_\w{30,}"),
        ("a W&B key", b"wandb", rb"(?i:wandb.{0,200}?(?:\Wkey|login))\W{1,6}(?P<secret>[0-9a-f]{40})(?![0-9a-f])"),
        ("a bearer token", b"bearer ", rb"Bearer (?P<secret>(?=[\w.-]*\d)[\w.=-]{20,})"),
    )
]
"""Each with its first letters in lower case. Finding those is far quicker than trying a pattern everywhere."""
_IN_A_URL = re.compile(rb"://[^\s/:@\"']{0,100}:(?P<secret>[^\s/\"']{1,200})@[\w\[]")

_ENDINGS = (b"password", b"passwd", b"passphrase", b"secret", b"key", b"token")
_NAMES_ONE = re.compile(
    rb"(?P<password>pass(?:word|wd|phrase))"
    rb"|(?P<key>(?:api|access|secret|private|account|wandb)[-_]?key|(?:client|app|api|aws)[-_]?secret"
    rb"|(?:access|auth|api|refresh|session|hub|hf)[-_]?token)"
    rb"|secret|token(?!s|iz)",
    re.IGNORECASE,
)
_NAME = re.compile(rb"[\w.-]*\Z")
_VALUE = re.compile(
    rb"""(?P<closed>\\*["'])? (?: [ \t]*(?P<sign>[:=])[ \t]* | ,?\s{0,20} )
    (?: \\*(?P<quote>["'])(?P<quoted>(?![:,\s])[^\n]{1,300}?)\\*(?P=quote) | (?P<bare>[^\s"',;)}\0]{1,300}) )""",
    re.VERBOSE,
)
_ENDS_THERE = re.compile(rb"""[ \t]*(?:\Z|[\r\n,;)}#"'\0])""")
_STANDS_FOR_ONE = re.compile(
    rb"[<\[{$%*?&!|>].*|(?i:null|none|true|false|empty|unset|redacted|x+|your.*)|.*\.\.\.|[A-Z_]*(?:KEY|TOKEN|PASS|SECRET)[A-Z_]*"
)
_IS_CODE_OR_A_PATH = re.compile(rb"[\w.]+[(\[].*|(?:self|args|cfg|config|os)\.[\w.]+|[~.]*/[^A-Z]*")
_MAY_BE_A_KEY = re.compile(rb"\S{8,}|(?=.*\d)\S{6,}")
_LOOKS_RANDOM = re.compile(rb"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]*(?:[A-Za-z0-9]{20}|[0-9a-f-]{36})[\w+/=.-]*")


class Secret(NamedTuple):
    kind: str
    """As in "a password"."""
    start: int
    end: int


def by_form(data: bytes) -> Iterator[Secret]:
    """Those that nothing else could be, so they can be looked for even in a vocabulary."""
    lower = data.lower()
    for kind, word, pattern in _FORMS:
        for position in _places_of(word, lower):
            if match := pattern.match(data, position):
                yield Secret(kind, *match.span("secret" if "secret" in pattern.groupindex else 0))


def by_name(data: bytes, *, is_code: bool = False) -> Iterator[Secret]:
    """Those in a URL, or after a name such as `password` or `--api-key`. In code, only a string can be one."""
    for position in _places_of(b"://", data):
        if (match := _IN_A_URL.match(data, position)) and not _STANDS_FOR_ONE.fullmatch(match["secret"]):
            yield Secret("a URL with a password", *match.span("secret"))
    lower = data.lower()
    for end in (position + len(word) for word in _ENDINGS for position in _places_of(word, lower)):
        if not (match := _VALUE.match(data, end)) or (match["bare"] and (is_code or match.start("bare") == end)):
            continue
        name, group = _NAME.findall(lower[max(0, end - 80) : end])[0], "quoted" if match["quoted"] else "bare"
        if _is_given_to(name, match) and (kind := _kind(name, match[group])):
            yield Secret(kind, *match.span(group))


def may_name_one(data: bytes) -> bool:
    """Whether it has a word that `by_name` looks for."""
    return bool(_NAMES_ONE.search(data)) or b"wandb" in data


def redacted(text: str) -> str:
    """Returns the text with `<secret>` in the place of each."""
    data, kept, position = text.encode(errors="surrogatepass"), [], 0
    for _, start, end in sorted([*by_form(data), *by_name(data)], key=lambda secret: secret.start):
        kept += [data[position:start], b"<secret>"] if start >= position else []
        position = max(position, end)
    return b"".join([*kept, data[position:]]).decode(errors="surrogatepass")


def _is_given_to(name: bytes, match: re.Match[bytes]) -> bool:
    """Whether what follows the name is its value, and not the next word of a sentence or a token's id."""
    if not match["sign"]:
        return name.startswith(b"--") and not match[0].strip(b"\"', \n").startswith(b"-")
    if not (bare := match["bare"]):
        return True
    if re.fullmatch(rb"[-\d.e]+", bare):
        return not match["closed"] and bare.isdigit() and len(bare) >= 6
    if match["sign"] == b"=":
        return bare.lower() != name
    return bool(_ENDS_THERE.match(match.string, match.end()))


def _kind(name: bytes, value: bytes) -> str | None:
    """The surer the name, the less the value must look like a secret. `pad_token` and `unk_token` are names too."""
    named = next((match for match in _NAMES_ONE.finditer(name) if match.end() == len(name)), None)
    if not named or _STANDS_FOR_ONE.fullmatch(value) or _IS_CODE_OR_A_PATH.fullmatch(value):
        return None
    if named["password"]:
        return "a password" if len(value) >= 4 else None
    is_one = _MAY_BE_A_KEY.fullmatch(value) if named["key"] else _LOOKS_RANDOM.fullmatch(value)
    return "a secret key or token" if is_one else None


def _places_of(word: bytes, data: bytes) -> Iterator[int]:
    position = -1
    while (position := data.find(word, position + 1)) >= 0:
        yield position
