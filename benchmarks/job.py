"""What the harness tells a producer or worker process, and the ledger in which they answer."""

import json
import mmap
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

VARIABLE = "BENCH_JOB"
DIGITS = 8
"""A task's text starts with its number, in this many digits."""
CHAIN = 5
"""How many steps a workflow has, unless it is a fan-out."""


@dataclass(frozen=True)
class Job:
    url: str
    folder: str
    handler: str = "async"
    sleep: float = 0
    concurrency: int = 100
    unique: bool = False
    size: int = 100

    mode: str = "bulk"
    first: int = 0
    count: int = 0
    producers: int = 100
    delay: float = 0

    extras: dict[str, Any] = field(default_factory=dict)
    """The shape of a workflow, or features that only soloq is measured with."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))

    def changed(self, extras: dict[str, Any] | None = None, **settings: Any) -> Self:
        return replace(self, extras=self.extras | (extras or {}), **settings)

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


class Ledger:
    """For each task: when it was due, when it last ran, and how often.

    It is a memory-mapped file, so a handler writes to it without a system call or a word to Redis, and
    what it wrote outlives a killed process. The Go and Node contenders know the same layout.
    """

    ENTRY_BYTES = 8 + 8 + 1

    def __init__(self, folder: str) -> None:
        with Path(folder, "ledger").open("r+b") as file:
            view = memoryview(mmap.mmap(file.fileno(), 0))
        # With every page resident from the start, the file is a constant that memory readings subtract.
        sum(view[:: mmap.PAGESIZE])
        self.bytes = len(view)
        times = 8 * (len(view) // self.ENTRY_BYTES)
        self.due = view[:times].cast("d")
        self.ran = view[times : 2 * times].cast("d")
        self.runs = view[2 * times :]

    @classmethod
    def create(cls, folder: str, tasks: int) -> Self:
        Path(folder, "ledger").write_bytes(bytes(tasks * cls.ENTRY_BYTES))
        return cls(folder)
