"""Prepare a TaskFilter, or searched text, for matching against stored bytes."""

from __future__ import annotations

import json
import re
from typing import Any

from soloq.model.task_filter import TaskFilter

_AFTER_JSON_KEY = re.compile(r'":\s*')
_QUOTED = re.compile(r"""["'`“”‘’]+(.*?)["'`“”‘’]+[,.;]?""", re.DOTALL)  # noqa: RUF001
_SHORTENED_ID = re.compile(r"(.+?)(?:…|\.\.\.)(.*)", re.DOTALL)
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


def filter_request(where: TaskFilter) -> dict[str, Any] | None:
    """What `matches` in lua/inspect/filter.lua takes. None if every task matches."""
    conditions = where.conditions().items()
    return {k: stored_spellings(v) if k in ("text", "error") else v for k, v in conditions} or None
