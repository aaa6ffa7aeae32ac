"""Mark secrets, such as pydantic's `SecretStr`, in stored JSON, and mask them for people.

The mark is white space around the secret's token, which every JSON reader ignores. It is part of the bytes,
so it also reaches their copies: a run's journal, a heartbeat, a schedule's entry and a key's preview.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from hashlib import sha256
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

from soloq.errors import PayloadError

MARK = b"\r\t\r \t\t"
"""No JSON formatter writes this. A carriage return ends the secret. lua/inspect/text.lua has both too."""
STARS = "**********"

_MARKED = re.compile(re.escape(MARK) + rb"([^\r]*)\r?")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+":?|[-\w.+]+')
# pydantic quotes the input that it refuses, and may cut it in the middle of a secret.
_REFUSED_INPUT = re.compile(r"input_value=.*(?=, input_type=)")
_SHORT_SECRET = 8
_revealed: ContextVar[set[bytes] | None] = ContextVar("soloq.secrets", default=None)


def reveal(secret: Any, encode: Callable[[Any], bytes]) -> Any:
    """The value of a secret, for an encoder. An enclosing `marking` call will mark it."""
    value = secret.get_secret_value()
    value = value.decode() if isinstance(value, bytes) else value
    if (revealed := _revealed.get()) is not None:
        # An empty string is no secret, and a colon follows the name of a field.
        revealed.update(
            each for each in _SCALAR.findall(encode(value)) if each != b'""' and each[-1:] != b":"
        )
    return value


def marking(encode: Callable[[Any], bytes], value: Any) -> bytes:
    """`encode(value)`, with each secret marked. Never name a uniqueness key after the result."""
    if _revealed.get() is not None:
        return encode(value)
    revealed: set[bytes] = set()
    token = _revealed.set(revealed)
    try:
        data = encode(value)
    finally:
        _revealed.reset(token)
    return _with_marks(data, revealed) if revealed else data


def _with_marks(data: bytes, tokens: Collection[bytes]) -> bytes:
    return _SCALAR.sub(lambda found: MARK + found[0] + b"\r" if found[0] in tokens else found[0], data)


def kept_marked(edited: bytes, original: bytes) -> bytes:
    """An edited payload, in which the secrets that it shares with the original are still marked."""
    if MARK not in original or MARK in edited:
        return edited
    if f'"{STARS}"'.encode() in edited:
        raise PayloadError(
            "the new payload has stars where a secret was masked, which would replace that secret. "
            "Give the secret itself, or edit the `payload` that `inspector.task` returns."
        )
    return _with_marks(edited, set(_MARKED.findall(original)))


def masked(data: bytes) -> bytes:
    """`data` with stars in place of each secret, even one that is cut short."""
    return _MARKED.sub(f'"{STARS}"'.encode(), data) if MARK in data else data


def concealed(text: str, payload: bytes) -> str:
    """For a name that is made from a payload: stars and a short digest in place of each of its secrets."""
    if MARK not in payload:
        return text
    for token in sorted(set(_MARKED.findall(payload)), key=len, reverse=True):
        stand_in = STARS + sha256(token).hexdigest()[:8]
        for spelling in token.decode().strip('"'), str(msgspec.json.decode(token)):
            text = text.replace(spelling, stand_in)
    return text


def _escaped(texts: set[str]) -> set[str]:
    """As they stand inside JSON, or the repr of a string or of bytes. Beside a ", a repr escapes each '."""
    found = {json.dumps(text, ensure_ascii=only)[1:-1] for text in texts for only in (True, False)}
    for text in texts:
        found |= {repr(text)[1:-1], repr(text.encode())[2:-1]}
        found |= {repr(text + '"')[1:-2], repr(text.encode() + b'"')[2:-2]}
    return found


def scrubbed(error: str, payload: bytes) -> str:
    """A task's error or traceback, with stars where it quotes a secret of the task's payload."""
    if MARK not in payload:
        return error
    spellings = set()
    for token in _MARKED.findall(payload):
        stored = token.decode(errors="replace")
        spellings.add(stored.strip('"'))
        # A payload that was edited by hand may not be JSON.
        with suppress(msgspec.DecodeError):
            value = str(msgspec.json.decode(stored))
            spellings |= {value, quote(value), quote(value, safe=""), quote_plus(value)}
            spellings |= _escaped({value} | _escaped({value}))
    error = _REFUSED_INPUT.sub(f"input_value={STARS}", error)
    for spelling in sorted(filter(str.strip, spellings), key=len, reverse=True):
        if len(spelling) >= _SHORT_SECRET:
            error = error.replace(spelling, STARS)
        elif spelling in error:
            # Inside a longer word or number, a short secret is there by chance.
            error = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", STARS, error)
    return error
