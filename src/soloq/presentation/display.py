"""Stored values as people read them, on a page or in a terminal."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate
from typing import Literal

import msgspec

from soloq.errors import StoreError, StoreUnavailableError
from soloq.info import CANCELLED, FailedAttempt, Progress, TaskInfo
from soloq.model.secrets import masked
from soloq.snapshots import FairKeyInfo, Findings, KeyInfo, Match, QueueInfo

STATES = ("active", "pending", "scheduled", "retry", "aggregating", "archived", "completed")
"""In the order in which they are shown."""
NO_RECORD = "It left no record, so it succeeded with no retention, or was deleted."
RUN_AWAITS = "a step, signal or sleep"

# Controls, lone surrogates and the marks that reorder text: each could pass one text off as another.
_DECEPTIVE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_BINARY = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]")
_UUID = re.compile("[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_LONGEST_JSON = 2**20
# Each line is indented by its depth, so the layout of deeper JSON grows with the square of its size.
_DEEPEST_JSON = 32
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_LONGEST_HEX = 2048
_ROW = 16


def visible(text: str) -> str:
    """`text` with its control characters, but for line feeds and tabs, written as escapes."""
    if text.replace("\n", "").isprintable():
        return text
    return _DECEPTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, most: int = 200) -> str:
    cut = text if len(text) <= most else f"{text[: most - 1]}…"
    return visible(cut).replace("\n", "\\n").replace("\t", "\\t")


def cut_middle(text: str, most: int, head: int | None = None) -> str:
    """One line that keeps both ends, since names may differ at either. `head` is how much of the start."""
    head = (most - 1) // 3 if head is None else head
    cut = text if len(text) <= most else f"{text[:head]}…{text[len(text) - (most - 1 - head) :]}"
    return one_line(cut, most)


def distinct_names(names: Iterable[str], most: int) -> dict[str, str]:
    """Each name cut to `most` characters, at a place that keeps them apart. If there is none, whole."""
    unique = set(names)
    for head in None, *range(most):
        cut = {name: cut_middle(name, most, head) for name in unique}
        if len(set(cut.values())) == len(unique):
            return cut
    return {name: one_line(name, len(name)) for name in unique}


def short_id(id: str) -> str:
    """Both ends of a UUID. An id that someone chose may differ anywhere, so it is kept if it can be."""
    return f"{id[:8]}…{id[-6:]}" if _UUID.fullmatch(id) else cut_middle(id, 64)


def key_status(key: KeyInfo) -> str:
    """Whether a key is held, cooling or timed."""
    return "cooling" if key.cooling else "timed" if key.policy == "timed" else "held"


def key_text(key: KeyInfo, most: int = 200) -> str | None:
    """What a key is made from, if that is known. An ellipsis marks text that is cut."""
    text = key.text or key.preview
    return text and one_line(f"{text}…" if key.cut else text, most)


def found_in(match: Match) -> str:
    return match.found_in if match.exact else f"{match.found_in}, partly"


def match_row(match: Match) -> tuple[str, str, str, str, str, str]:
    """A match's queue, id, type, state, outcome, and where it has the text."""
    task = match.task
    return task.queue, task.id, task.type, str(task.state), outcome(task), found_in(match)


def found(findings: Findings) -> str:
    """How many tasks and keys a search found."""
    shown = len(findings.matches)
    said = count(findings.total, "task") + f" (the closest {shown:,} are shown)" * (shown < findings.total)
    return f"Found {said}" + f" and {count(findings.total_keys, 'uniqueness key')}" * bool(findings.keys)


def not_searched(findings: Findings) -> str:
    return f"Not searched: {'; '.join(findings.not_searched)}."


def blocked(share: FairKeyInfo) -> str:
    return f"{'~' * share.blocked_is_estimate}{share.blocked:,}"


def fair_keys(largest: Sequence[FairKeyInfo]) -> str:
    """The largest fair keys on one line. Empty if there are none."""
    said = [
        f"{cut_middle(each.fair_key or '(none)', 32)} {'~' * each.blocked_is_estimate}"
        f"{each.pending + each.blocked:,} ({duration(each.oldest_age)})"
        for each in largest
    ]
    return f"Largest fair keys, with their oldest waits: {', '.join(said)}" if said else ""


def sentence(error: Exception) -> str:
    text = str(error)
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith(('.', '?')) else '.'}"


def outage(error: StoreError) -> str:
    cause = "is not answering" if isinstance(error, StoreUnavailableError) else "refused a request"
    return f"Redis {cause}, so what you see is not current. {sentence(error)}"


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def state_count(info: QueueInfo, state: str) -> str:
    """How many tasks are in the state, or with "size" in all. A tilde marks an estimate."""
    is_estimate = info.aggregating_is_estimate and state in ("aggregating", "size")
    return f"{'~' * is_estimate}{getattr(info, state):,}"


def archive_drops(info: QueueInfo) -> str:
    """What the archive's limits have deleted."""
    by_limit = f"{info.dropped_by_age:,} by age, {info.dropped_by_count:,} by count"
    return f"{by_limit}, {info.dropped_cancelled:,} cancelled"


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


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.1 else f"{round(share, 1):g}%"


def standing(task: TaskInfo) -> str:
    """Where a task stands within its state, in a few words."""
    if task.state == "active":
        return "lease expired" if task.orphaned else "cancelling" if task.cancel_requested else "running"
    error_type = (task.last_error or "").partition(":")[0]
    if task.state == "retry" and error_type == "RunHeldError":
        return "is held"
    if task.waits_for:
        return f"waits for {RUN_AWAITS if task.waits_for == 'workflow' else f'its {task.waits_for}'}"
    if task.state in ("scheduled", "retry") and task.next_process_at:
        return f"due {relative(task.next_process_at)}"
    if task.ended:
        how = {"succeeded": "done", "archived": "archived by hand"}.get(task.ended, task.ended)
        how = "undo failed" if how == "failed" and error_type == "UndoFailedError" else how
        return f"{how} {relative(task.ended_at)}" if task.ended_at else how
    return {"pending": "ready", "aggregating": "waits for its group"}.get(task.state, "")


def outcome(task: TaskInfo) -> str:
    """Its `standing`, with how long it has waited and how often it has failed."""
    said = standing(task)
    if task.waiting_since:
        since = relative(task.waiting_since)
        said = f"{said}, since {since}" if task.waits_for else f"queued {since}"
    failed = task.failures[-1].attempt if task.failures else task.retried
    return f"{said}, after {count(failed, 'failure')}" if failed > (task.ended == "failed") else said


def last_error(task: TaskInfo) -> str | None:
    """The task's last error. A cancel is none."""
    return None if task.last_error == CANCELLED else task.last_error


def failure(failed: FailedAttempt) -> str:
    where = f" on {failed.worker}" if failed.worker else ""
    return f"#{failed.attempt} at {timestamp(failed.at)}{where}: {one_line(failed.error, 600)}"


def progress(reported: Progress) -> str:
    total = f" of {reported.total:.10g}" if reported.total else ""
    return f"{reported.done:.10g}{total}{f': {reported.message}' if reported.message else ''}"


def facts(task: TaskInfo, status: str | None = None) -> list[tuple[str, str]]:
    """The fields that say something, by name. `status` replaces the task's `standing`."""
    moments = {
        "Due": None if task.state == "pending" or task.waits_for else task.next_process_at,
        "Waiting since": task.waiting_since,
        "Last failed": last_error(task) and task.last_failed_at,
        "Archived": task.ended in ("cancelled", "archived") and task.ended_at,
        "Completed": task.completed_at,
        "Deadline": task.deadline,
        "Scheduled for": task.scheduled_for,
    }
    texts = {
        "Id": task.id,
        "Status": status or standing(task),
        "Progress": task.progress and progress(task.progress),
        "Retries": f"{task.retried} of {task.max_retry} spent",
        **{name: at and f"{relative(at)} · {timestamp(at)}" for name, at in moments.items()},
        "Timeout": task.timeout and duration(task.timeout),
        "Retention": task.retention and duration(task.retention),
        "Fair key": task.fair_key,
        "Priority": task.priority,
        "Tags": ", ".join(task.tags),
        "Group": task.group,
        "Uniqueness key": task.key,
    }
    return [(name, str(text)) for name, text in texts.items() if text]


@dataclass(frozen=True, slots=True)
class Rendering:
    kind: Literal["empty", "JSON", "text", "binary"]
    text: str
    cut: bool
    size: int
    """With secrets masked, so that it does not tell their length."""


def render(data: bytes, most: int = 16_000) -> Rendering:
    """JSON laid out, other text as it is, and anything else as a hex dump. Secrets are masked."""
    size = len(data := masked(data))
    if not data:
        return Rendering("empty", "", False, size)
    text = _as_text(data, most)
    if text is None:
        return Rendering("binary", _hex_dump(data[:_LONGEST_HEX]), size > _LONGEST_HEX, size)
    if size <= _LONGEST_JSON and not _nests_too_deep(data):
        try:
            # Only white space changes, so long numbers and repeated keys are shown as they are stored.
            laid_out = msgspec.json.format(data, indent=2)
        except msgspec.DecodeError:
            pass
        else:
            shown = visible(laid_out[:most].decode(errors="ignore"))
            return Rendering("JSON", shown, len(laid_out) > most, size)
    return Rendering("text", visible(text), size > most, size)


def preview(data: bytes, most: int = 120) -> str:
    """The start of `data` on one line. Secrets are masked."""
    text = _as_text(data := masked(data), most * 4)
    return one_line(data[:most].hex(" ") if text is None else text, most)


def _nests_too_deep(data: bytes) -> bool:
    brackets = _JSON_STRING.sub(b"", data).translate(None, _NOT_BRACKETS)
    return any(depth > _DEEPEST_JSON for depth in accumulate(1 if b in b"[{" else -1 for b in brackets))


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
