"""Prepare a TaskFilter, or searched text, for matching against stored bytes."""

from __future__ import annotations

import json
import re
from typing import Any

from soloq.model.task_filter import TaskFilter

_AFTER_JSON_KEY = re.compile(r'":\s*')
_QUOTED = re.compile(r"""["'`“”‘’]+(.*?)["'`“”‘’]+[,.;]?""", re.DOTALL)  # noqa: RUF001
_SHORTENED_ID = re.compile(r"(.+?)(?:…|\.\.\.)(.*)", re.DOTALL)
_LITERAL = re.compile(r"""["`“”{]|^\s*['‘]""")  # noqa: RUF001
_WORD_GAP = re.compile(r"\s+|(?<=[^\W\d])[:=](?=\d)")
_MOST_WORDS = 8
_GO_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}


def unquoted(typed: str) -> str:
    """Pasted text, without the spaces and quotes that came with it."""
    quoted = _QUOTED.fullmatch(typed.strip())
    return (quoted and quoted[1].strip()) or typed.strip()


def id_ends(typed: str) -> tuple[str, str] | None:
    """The start and end of an id that is shortened as lists show it."""
    found = _SHORTENED_ID.fullmatch(typed)
    return (found[1], found[2]) if found else None


def stored_spellings(text: str) -> list[str]:
    """The ways in which `text` may be stored, with ASCII letters in lower case.

    Lua lowers only ASCII, and JSON encoders differ in their spaces and escapes.
    """
    forms = {text, text.lower(), text.upper(), text.title()}
    forms |= {_AFTER_JSON_KEY.sub(colon, form) for form in forms for colon in ('":', '": ')}
    forms |= {json.dumps(form, ensure_ascii=escape)[1:-1] for form in forms for escape in (True, False)}
    forms |= {form.translate(_GO_ESCAPES) for form in forms}
    return sorted({form.encode().lower().decode() for form in forms})


def text_request(typed: str) -> dict[str, Any]:
    """What a search box sends to Lua: the text, and the words that may instead stand apart.

    So "order #1042" and "order:1042" find `{"order":1042}`. Text in quotes, and JSON, has to match as it is.
    """
    text = unquoted(typed)
    words = list(dict.fromkeys(filter(None, (word.strip("#,.:;()?!") for word in _WORD_GAP.split(text)))))
    if _LITERAL.search(typed) or not 0 < len(words) <= _MOST_WORDS or words == [text]:
        return {"text": stored_spellings(text)}
    # The word that is likely the rarest goes first, since the first one missing ends the check.
    words.sort(key=lambda word: (word.isalpha(), -len(word)))
    return {"text": stored_spellings(text), "words": list(map(stored_spellings, words))}


def filter_request(where: TaskFilter) -> dict[str, Any] | None:
    """What `matches` in lua/inspect/filter.lua takes. None if every task matches."""
    conditions = where.conditions().items()
    return {k: stored_spellings(v) if k in ("text", "error") else v for k, v in conditions} or None
