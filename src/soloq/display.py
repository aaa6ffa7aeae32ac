"""Stored values as people read them, on a page or in a terminal."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import msgspec

# Controls, lone surrogates and the marks that reorder text: each could pass one text off as another.
_DECEPTIVE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_BINARY = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_LONGEST_JSON = 2**20
_LONGEST_HEX = 2048
_ROW = 16


def visible(text: str) -> str:
    """`text` with its control characters, but for line feeds and tabs, written as escapes."""
    return text if text.isprintable() else _DECEPTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, most: int = 200) -> str:
    cut = text if len(text) <= most else f"{text[: most - 1]}…"
    return visible(cut).replace("\n", "\\n").replace("\t", "\\t")


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def compact(number: float) -> str:
    """At most three digits: 0.25, 12.5, 1.2k, 34M."""
    for suffix in ("", "k", "M", "B"):
        if abs(number) < 999.5:
            return f"{round(number, 3):.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}T"


def byte_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TB"


def duration(seconds: float) -> str:
    """The two largest units: 250ms, 1.5s, 3m 20s, 2d 4h."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds > 0 else "0s"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    rest, parts = round(seconds), list[str]()
    for unit, length in _TIME_UNITS:
        amount, rest = divmod(rest, length)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime) -> str:
    ahead = round((moment - datetime.now(UTC)).total_seconds())
    return "now" if ahead == 0 else f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"


def timestamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


@dataclass(frozen=True, slots=True)
class Rendering:
    kind: Literal["empty", "JSON", "text", "binary"]
    text: str
    cut: bool


def render(data: bytes, most: int = 16_000) -> Rendering:
    """JSON laid out, other text as it is, and anything else as a hex dump."""
    if not data:
        return Rendering("empty", "", False)
    text = _as_text(data, most)
    if text is None:
        return Rendering("binary", _hex_dump(data[:_LONGEST_HEX]), len(data) > _LONGEST_HEX)
    if len(data) <= _LONGEST_JSON:
        try:
            # Only white space changes, so long numbers and repeated keys are shown as they are stored.
            laid_out = msgspec.json.format(data, indent=2)
        except (msgspec.DecodeError, RecursionError):
            pass
        else:
            return Rendering("JSON", visible(laid_out[:most].decode(errors="ignore")), len(laid_out) > most)
    return Rendering("text", visible(text), len(data) > most)


def preview(data: bytes, most: int = 120) -> str:
    text = _as_text(data, most * 4)
    return one_line(data[:most].hex(" ") if text is None else text, most)


def _as_text(data: bytes, most: int) -> str | None:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data[:most], final=len(data) <= most)
    except UnicodeDecodeError:
        return None
    return None if _BINARY.search(text) else text


def _hex_dump(data: bytes) -> str:
    lines = []
    for offset in range(0, len(data), _ROW):
        row = data[offset : offset + _ROW]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        lines.append(f"{offset:06x}  {row.hex(' '):<{_ROW * 3}} {letters}")
    return "\n".join(lines)
