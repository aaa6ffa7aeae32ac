"""Walk through a listing that comes in pages."""

from collections.abc import Callable, Iterator

from soloq.snapshots import Item, Page
from soloq.store.constants import MAX_BATCH


def across_pages(read: Callable[..., Page[Item]]) -> Iterator[Item]:
    """`read` takes `size=` and `cursor=`."""
    cursor: int | None = 0
    while cursor is not None:
        page = read(size=MAX_BATCH, cursor=cursor)
        yield from page
        cursor = page.next_cursor
