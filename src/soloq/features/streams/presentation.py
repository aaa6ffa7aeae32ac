"""A stream's events as the dashboards show them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby

import msgspec

from soloq.features.streams.store import Page
from soloq.features.streams.values import StreamEvent
from soloq.presentation import display

_LONGEST_ROW = 16_000


def rows(page: Page, formatted: Callable[[bytes], str] | None = None) -> list[tuple[StreamEvent[bytes], str]]:
    """The first event and the text of each row, with secrets masked and control characters escaped."""
    return [(event, display.visible(text[-_LONGEST_ROW:])) for event, text in _joined(page, formatted)]


def _joined(page: Page, formatted: Callable[[bytes], str] | None) -> Iterator[tuple[StreamEvent[bytes], str]]:
    """Strings that one task emitted in a row, such as a model's tokens, read as one text."""
    events = page.events(lambda data: data, masks_secrets=True)
    for is_text, alike in groupby(events, lambda e: e.kind == "data" and e.value[:1] == b'"' and e.task_id):
        group = list(alike)
        if is_text and not formatted:
            yield (
                group[0],
                "".join(msgspec.json.decode(event.value) for event in group if event.kind == "data"),
            )
            continue
        for event in group:
            if event.kind == "data":
                yield event, (formatted or bytes.decode)(event.value)
            else:
                yield event, event.value or "Its earlier data no longer counts."
