"""Where a text may hold a secret: in an argument, in a message, or in a line of code."""

from __future__ import annotations

import functools
import os
import re
import string
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from firstfault.launch.plain_words import is_plain, words_of


class Span(NamedTuple):
    start: int
    end: int


class Secrecy(IntEnum):
    """What a name says of its value."""

    NONE = 0
    MAYBE = 1  # `key` and `token` are also everyday words of deep learning.
    SURE = 2


_SURE = re.compile(
    r"secret(?!ar)|passw(?:or)?d|passphrase|passcode|credential|authorization"
    r"|(?:api|access|private|license|account|app|client|master|signing|encryption|subscription"
    r"|service|wandb|openai|anthropic|comet|aws|ssh)keys?$"
    r"|(?:api|access|auth|refresh|session|bearer|hf|hub|github|gh|git|slack|bot|sas)tokens?$"
)
_SURE_LAST = re.compile(r"pwd|cookie|creds|dsn|jwt|otp|bearer|webhook")
_MAYBE_LAST = re.compile(r".*(?:token|key)|auth|pass|pw|pin|pat|sig|signature|sas|login")
_ABOUT_ONE = re.compile(r"file|path|dir|env|name|len|length|size|dim|bits|type|stdin|py|sh")
_EVERYDAY = re.compile(
    r"pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|max|min|num|per|next|last|first|second"
    r"|image|text|label|input|output|target|sort|metric|loss|forward|backward|single|low|high"
)
_SWITCH = re.compile(r"true|false|none|null|yes|no|\$\{?[\w:.]+\}?|\{[\w.]*\}|", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")

_NAME = r"(?<![\w.-])[\w.-]{1,80}"
_QUOTED = r"""[rbfuRBFU]{0,2}(?P<quote>\\?(?:"{3}|'{3}|["']))(?P<text>(?:\\.|[^\\\n])*?)"""
_QUOTED += r"(?:(?P=quote)|$)"
_GROUP = r"(?P<group>[\[{(](?:[^\[\]{}()]|[\[{(][^\[\]{}()]*[\]})])*[\]})])"
_IS = r"""(?:\\?["']\]?)?(?:: *[\w\[\]| .]{1,30}?(?= *=))? *(?::=|[=!]=|[=:]) *"""
_THEN = r"""\\?["'], *(?:type=\w+, *)?(?:default *= *)?"""
_BARE = r"(?P<bare>(?:(?:Bearer|Basic|Token) +)?[^\s\"'][^\s\"']*?(?=[,;)\]}]*(?:[\s\"']|$)))"
_NAMES = re.compile(_NAME + r"""(?=\\?["']|\s|[=:(!])""")
_VALUE_IN_TEXT = re.compile(
    rf"(?:(?P<assigned>{_IS})|{_THEN}|\s+)(?:{_QUOTED}|{_GROUP}|{_BARE})", re.MULTILINE
)
_VALUE_IN_CODE = re.compile(
    rf"(?:{_IS}|(?P<beside>{_THEN}|\())(?:{_QUOTED}|{_GROUP}|(?P<bare>\d{{4,}}\b))", re.MULTILINE
)
_LITERAL = re.compile(rf"(?<!\w){_QUOTED}|(?:^|(?<=\s))# (?P<comment>.*)", re.MULTILINE)
_WHOLE_ARGUMENT = re.compile(r"(?:--?[\w-]+=)??[+~]*([\w./-]{1,80})(?:=|: ?)(.+)", re.DOTALL)

_URL = re.compile(
    r"(?<=\w://)(?:(?P<user>[^\s/\"']*|[^\s/:\"']*:(?!\d+/)[^\s\"']*)@)?(?P<place>[^\s?#\"'`]*)"
    r"(?:[?#](?P<query>[^\s\"'`]+))?"
)
_LOGIN = re.compile(
    r"(?<![\w.:/-])[\w.-]+:(?!//)([^\s@\"'/:]+)@[A-Za-z]"
    r"|(?<![\w-])(?:-u|--user|--proxy-user)[ =]*[\"']?[^\s:\"']+:([^\s\"']+)"
    r"|\b(?:Bearer|Authorization: Basic) +([\w.~+/=-]+)"
    r"|\b((?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-)(?![a-z_-]+[_-][a-z_]+\b)[\w-]{20,})"
    r"|\b(AKIA[A-Z0-9]{16})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)"
)
_SHORT_OPTION = re.compile(r"(?<![\w-])-p +(?![\d:.-]+(?:\s|$))([^\s/]+)(?!\S)")
_TOKEN = re.compile(r"""[^\s"'`{}\[\](),;=:|<>\\]+""")
_REQUIREMENT = re.compile(r"[a-z][a-z-]{1,40}\d{0,2}(?:[<>]=?|==)\d+(?:[.,'\s]|$)")
_RUN = re.compile(r"[\w+/.~-]+", re.ASCII)
_NO_WORD = re.compile(r"\w[!#^&?$]+\w")
_MIXED = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)")
_FOLDER = re.compile(r"[a-z_.~-]*\d{0,3}")
_SHORTEST_IN_MESSAGE, _SHORTEST_IN_CODE = 8, 12  # Code has such strings as "bhqd,bhkd->bhqk".


@functools.lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    words = [word for word in words_of(name) if not word.isdecimal()]
    if not words or _ABOUT_ONE.fullmatch(words[-1]):
        return Secrecy.NONE
    if _SURE.search("".join(words)) or _SURE_LAST.fullmatch(words[-1]):
        return Secrecy.SURE
    is_everyday = len(words) > 1 and _EVERYDAY.fullmatch(words[-2])
    return Secrecy.MAYBE if _MAYBE_LAST.fullmatch(words[-1]) and not is_everyday else Secrecy.NONE


def named_in_argument(word: str, previous: str) -> Iterator[Span]:
    """What its name, its place or its form shows to be a secret, however plain it looks."""
    is_script = re.fullmatch(r"-[a-z]*c", previous)  # As in `sh -c`.
    is_option = re.fullmatch(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]|--", word, re.DOTALL)
    whole = None if is_script else _WHOLE_ARGUMENT.fullmatch(word)
    if _takes_a_secret(previous) and not is_option and not _SWITCH.fullmatch(word):
        yield Span(0, len(word))
    elif whole and secrecy(whole[1]) and not _SWITCH.fullmatch(whole[2]):
        yield Span(*whole.span(2))
    else:
        text = f"{previous} {word}" if previous in ("-p", "-u", "--user", "--proxy-user") else word
        shift = len(text) - len(word)
        found = [*_named_in_text(text, Secrecy.MAYBE), *_by_form(text)]
        found += [Span(*match.span(1)) for match in _SHORT_OPTION.finditer(text)]
        yield from (Span(start - shift, end - shift) for start, end in found if start >= shift)


def unknown_in_argument(word: str) -> Iterator[Span]:
    """All that is not known to be harmless."""
    if not os.path.lexists(word):
        for token in _TOKEN.finditer(word):
            if _NO_WORD.search(token[0]) and not os.path.lexists(token[0]):
                yield Span(*token.span())
            else:
                yield from _odd(token, 0)


def in_message(text: str) -> Iterator[Span]:
    """Of an exception, which may quote anything."""
    yield from _named_in_text(text, Secrecy.SURE)
    yield from in_code(text)
    for run in _RUN.finditer(text):
        yield from _odd(run, _SHORTEST_IN_MESSAGE)


def in_code(text: str) -> Iterator[Span]:
    """Also in a sentence that quotes code. Names and expressions always stay."""
    yield from _by_form(text)
    for name in _NAMES.finditer(text):
        level = secrecy(name[0])
        if level and (value := _VALUE_IN_CODE.match(text, name.end())):
            yield from _named_in_code(name[0], level, value)
    for literal in _LITERAL.finditer(text):
        start, end = literal.span("comment" if literal["comment"] else "text")
        inside = _named_in_text(text[start:end], Secrecy.SURE)
        yield from (Span(start + first, start + last) for first, last in inside)
        for run in _RUN.finditer(text, start, end):
            is_mixed = _MIXED.match(run[0])
            yield from _odd(run, _SHORTEST_IN_MESSAGE if is_mixed else _SHORTEST_IN_CODE)


def logins_in(text: str) -> Iterator[Span]:
    """The passwords in URLs, such as a database's."""
    for url in _URL.finditer(text):
        if url["user"]:
            yield Span(url.start("user") + url["user"].find(":") + 1, url.end("user"))


def _takes_a_secret(name: str) -> bool:
    """Whether the next word is its value: `--token`, or `WANDB.API_KEY` in a list of overrides."""
    if not re.fullmatch(r"[\w.-]+", name) or not is_plain(name):
        return False
    is_option = name.startswith("-") or len(words_of(name)) > 1
    return secrecy(name) >= (Secrecy.MAYBE if is_option else Secrecy.SURE)


def _named_in_text(text: str, least: Secrecy) -> Iterator[Span]:
    """Below `least`, a name counts only as an option or before a bare `=`."""
    for name in _NAMES.finditer(text):
        level = secrecy(name[0])
        if not level or not (value := _VALUE_IN_TEXT.match(text, name.end())):
            continue
        part = next(part for part in ("text", "group", "bare") if value[part] is not None)
        is_option, sign = name[0].startswith("-"), value["assigned"]
        if sign:
            is_secret = level >= least or is_option or (sign == "=" and part == "bare")
        elif value[part].startswith("--"):
            is_secret = False
        elif least is Secrecy.MAYBE:
            is_secret = _takes_a_secret(name[0])
        else:
            is_secret = is_option or (level is Secrecy.SURE and value[0].startswith((" '", ' "')))
        if is_secret and not _SWITCH.fullmatch(value[part]):
            yield Span(*value.span(part))


def _named_in_code(name: str, level: Secrecy, value: re.Match[str]) -> Iterator[Span]:
    is_sure = level is Secrecy.SURE
    if value["bare"]:
        if is_sure or words_of(name)[-1] == "pin":
            yield Span(*value.span("bare"))
    elif value["group"]:
        if is_sure or words_of(name)[-1] == "auth":  # auth=("me", "mine")
            inside = _LITERAL.finditer(value.string, *value.span("group"))
            yield from (Span(*literal.span("text")) for literal in inside if literal["text"])
    elif not _SWITCH.fullmatch(text := value["text"]) and not _SPECIAL_TOKEN.fullmatch(text):
        is_name = is_plain(text) and bool(re.fullmatch(r"[\w./{} ]+", text))
        if value["beside"]:  # ("HF_TOKEN", "..."), unlike ("password", "user") or get_secret("db").
            is_sure = is_sure and value["beside"] != "(" and not name.isalpha()
            is_sure = is_sure or (name.startswith("-") and not text.startswith("-"))
        elif words_of(name)[-1] in ("token", "pass", "pw"):
            is_name = is_name and len(text) < _SHORTEST_IN_MESSAGE
        if is_sure or (not is_name and len(text) >= _SHORTEST_IN_MESSAGE):
            yield Span(*value.span("text"))


def _by_form(text: str) -> Iterator[Span]:
    for found in _LOGIN.finditer(text):
        yield Span(*found.span(found.lastindex or 0))
    yield from logins_in(text)
    for url in _URL.finditer(text):
        yield from (Span(*url.span(part)) for part in ("user", "query") if url[part])
        for token in _TOKEN.finditer(text, *url.span("place")):
            yield from _odd(token, 0)


def _odd(token: re.Match[str], shortest: int) -> Iterator[Span]:
    """Of a path, the folders with ordinary names stay. A key may hold slashes too."""
    text = token[0]
    if len(text) < shortest or is_plain(text) or os.path.lexists(text.rstrip(".")):
        return
    if shortest and (text.startswith("_Z") or _is_alphabet(text)):  # "_Z" starts a C++ symbol.
        return
    if shortest and _REQUIREMENT.match(token.string, token.start()):
        return
    parts = list(re.finditer(r"[^/]+", text))
    odd = [part for part in parts if not (_FOLDER.fullmatch(part[0]) and is_plain(part[0]))]
    odd = odd or parts
    if shortest < _SHORTEST_IN_CODE or any(len(part[0]) >= shortest for part in odd):
        yield Span(token.start() + odd[0].start(), token.start() + odd[-1].end())


def _is_alphabet(text: str) -> bool:
    runs = re.findall(r"[a-z]+|[A-Z]+|\d+", text)
    return all(len(run) >= len(string.digits) and list(run) == sorted(set(run)) for run in runs)
