"""Commands whose libraries are optional."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from soloq.cli.common import Failure


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Failure(f"this command needs {error.name}. Install it: pip install 'soloq[{extra}]'") from None
