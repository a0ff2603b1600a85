"""Finds tokens, keys and passwords in text: by their own form, or by the name that they are given under."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# In a pickle, a string follows its length, which may look like a letter.
_START = rb"(?:(?<![A-Za-z0-9])|(?<=\x8c.))"
_FORMS = [
    (kind, word, re.compile(pattern, re.DOTALL))
    for kind, word, pattern in (
        ("a Hub token", b"hf_", rb"(?<!/)hf_(?:oauth_|jwt_)?[A-Za-z0-9]{30}[\w.-]*"),
        ("a Hub token", b"api_org_", rb"api_org_[A-Za-z0-9]{30}\w*"),
        ("a private key", b"private key", rb"PRIVATE KEY[A-Z ]{0,8}-----(?:\s|\\[rn]){1,80}[\w+/]{2}[\w+/=\s\\]*"),
        ("an AWS key", b"akia", _START + rb"AKIA[A-Z2-7]{16}(?![A-Z0-9])"),
        ("a GitHub token", b"gh", _START + rb"gh[pousr]_[A-Za-z0-9]{30,}"),
        ("a GitHub token", b"github_pat_", rb"github_pat_\w{20,}"),
        ("a GitLab token", b"glpat-", rb"glpat-[\w-]{20,}"),
        ("an API key", b"sk-", _START + rb"sk-(?:(?:proj|ant|or|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9]{20,})"),
        ("an API key", b"gsk_", _START + rb"gsk_[A-Za-z0-9]{40,}"),
        ("a signed URL", b"sig=", rb"(?<=[?&])sig=(?P<secret>[\w%+/]{40,}=?)"),
        ("a Google key", b"aiza", _START + rb"AIza[\w-]{35}(?![A-Z0-9+/=])"),
        ("a Slack token", b"xox", rb"xox[abeprs]-\d[\w-]{10,}"),
        ("a webhook's URL", b"hooks.slack.com/", rb"hooks\.slack\.com/\w+/T\w+/[\w/]{20,}"),
        ("a webhook's URL", b"/api/webhooks/", rb"/api/webhooks/\d+/[\w-]{30,}"),
        ("a W&B key", b"wandb_v1_", rb"wandb_v1_\w{30,}"),
        ("a W&B key", b"wandb", rb"(?i:wandb.{0,200}?(?:\Wkey|login))\W{1,6}(?P<secret>[0-9a-f]{40})(?![0-9a-f])"),
        ("a password", b"authorization", rb"(?i:authorization\W{1,5}basic) (?P<secret>[A-Za-z0-9+/]{8,}=*)"),
        ("a bearer token", b"bearer ", rb"Bearer (?P<secret>(?=[\w.-]*\d)[\w.=-]{20,})"),
    )
]
"""Each with its first letters in lower case. Finding those is far quicker than trying a pattern everywhere."""
_IN_A_URL = re.compile(rb"(?<=[A-Za-z0-9]{3})://[\w.%+-]{0,100}:(?P<secret>(?!\d+/)[!#-&(-~]{1,200})@[\w.-]{2}")

_ENDINGS = (b"pass", b"password", b"passwd", b"passphrase", b"pwd", b"secret", b"key", b"token")
_NAMES_ONE = re.compile(
    rb"(?P<password>pass(?:word|wd|phrase)|(?:db|sql|pg|redis|smtp|mail|user|admin|auth)[-_]?(?:pass|pwd)(?![a-z]))"
    rb"|(?P<key>(?:api|access|secret|private|account|wandb|comet|openai|anthropic)[-_]?key"
    rb"|(?:client|app|api|aws)[-_]?secret|(?:access|auth|api|refresh|session|hub|hf)[-_]?token)"
    rb"|secret|token(?!s|iz)",
    re.IGNORECASE,
)
_NAME = re.compile(rb"[\w.-]*\Z")
_STRING = rb"""\\*(?P<quote>["'])(?P<quoted>(?![:,\s])[^\0-\x1f]{1,300}?)\\*(?P=quote)"""
_WORD = rb"""(?P<bare>[^\0-\x20"',;)}\\]{1,300})"""
_VALUE = re.compile(
    rb"""(?P<closed>\\*["'])? (?:
        \]?[ \t]*(?P<sign>[:=])[ \t]*(?:str[ ]?=[ ]?|[>|]-?\s+)?
        | ,?\s{0,20}(?:-[ ])?
    )(?:%b|%b)"""
    % (_STRING, _WORD),
    re.VERBOSE,
)
_VALUE_APART = re.compile(
    rb"""[\s:{,"']+(?:desc: null\s+)?(?P<sign>value|default)["']? ?[:=] ?(?P<closed>)(?:%b|%b)""" % (_STRING, _WORD)
)
"""As W&B writes a config, and Kubernetes a variable."""
_SOON_AFTER = re.compile(rb"(?:\x1b\[[\d;]*m|[^\w\n/]){1,80}(?P<bare>[\w+/=.-]{20,300})")
"""A key is known by its look across any punctuation, as in a table or a coloured log."""
_ENDS_THERE = re.compile(rb"""[ \t]*(?:\Z|[\r\n,;)}#"'\0\\\x1b])""")
_STANDS_FOR_ONE = re.compile(
    rb"<.*>|\[.*\]|\{.*|\$[{(].*|\$[A-Z_]+|%\(.*|[*?]+|.*\.\.\.|[A-Z_-]*(?:KEY|TOKEN|PASS|SECRET)[A-Z_]*|token-abc123"
    rb"|(?i:null|none|true|false|empty|unset|redacted|string|x+|(?:\w\w[-_])?your.*|.*(?:not[-_]needed|required))"
)
_IS_CODE = re.compile(rb"[A-Za-z_.]+[(\[].*|(?:self|args|cfg|config|os)\.[\w.]+|[<\[]\S*|(?:!!|[&*])[a-z/_]+\S*")
_IS_A_PATH = re.compile(rb"[~.]*/[^A-Z]*|[\w./-]*/[\w-]+\.[a-z]{2,4}")
_MAY_BE_A_KEY = re.compile(rb"\S{8,}|(?=.*\d)\S{6,}")
_LOOKS_RANDOM = re.compile(
    rb"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]*(?:[A-Za-z0-9]{20}|[0-9a-f-]{36})[\w+/=.-]*|(?=.*\d)[A-Za-z0-9+/]{40}"
)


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
        before = lower[max(0, end - 80) : end]
        name = _NAME.findall(before)[0]
        if named := next((match for match in _NAMES_ONE.finditer(name) if match.end() == len(name)), None):
            begins_a_line = not before.removesuffix(name).rpartition(b"\n")[2].strip()
            for start, stop in _values_after(data, end, name, is_code=is_code, is_a_setting=begins_a_line):
                if kind := _kind(named, data[start:stop]):
                    yield Secret(kind, start, stop)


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


def _values_after(
    data: bytes, end: int, name: bytes, *, is_code: bool, is_a_setting: bool
) -> Iterator[tuple[int, int]]:
    """Where the value of the name that ends there may lie."""
    if (match := _SOON_AFTER.match(data, end)) and _LOOKS_RANDOM.fullmatch(match["bare"]):
        yield match.span("bare")
    elif match := _VALUE_APART.match(data, end) or _VALUE.match(data, end):
        is_given = match["sign"] or (name.startswith(b"--") and not (match["quoted"] or match["bare"]).startswith(b"-"))
        if is_given and match["quoted"]:
            yield match.span("quoted")
        elif is_given and not is_code and match.start("bare") > end and _is_a_value(match, is_a_setting):
            yield match.span("bare")


def _is_a_value(match: re.Match[bytes], is_a_setting: bool) -> bool:
    """Whether a word with no quotes is one, and not code, a token's id or the next word of a sentence."""
    if re.fullmatch(rb"[-\d.e]+", word := match["bare"]):
        return word.isdigit() and len(word) >= (7 if match["closed"] else 6)
    if _IS_CODE.fullmatch(word):
        return False
    if match["sign"] == b"=":
        return not re.fullmatch(rb"(?:[a-z]+_)*(?:password|key|token)", word)
    return match["sign"] != b":" or is_a_setting or bool(_ENDS_THERE.match(match.string, match.end()))


def _kind(named: re.Match[bytes], value: bytes) -> str | None:
    """The surer the name, the less the value must look like a secret. `pad_token` and `unk_token` are names too."""
    if _STANDS_FOR_ONE.fullmatch(value) or _IS_A_PATH.fullmatch(value):
        return None
    if named["password"]:
        return "a password" if len(value) >= 4 else None
    return "a secret key or token" if (_MAY_BE_A_KEY if named["key"] else _LOOKS_RANDOM).fullmatch(value) else None


def _places_of(word: bytes, data: bytes) -> Iterator[int]:
    position = -1
    while (position := data.find(word, position + 1)) >= 0:
        yield position
