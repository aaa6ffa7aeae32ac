"""What producers, handlers and faults did, kept outside Redis: a file of JSON lines for each process.

Times are those of the machine, whose clock no fault touches.
"""

import os
from pathlib import Path
from typing import Any, Literal, Union

import msgspec

FOLDER = "SOLOQ_CHAOS_LEDGER"
STORED = ("created", "replaced")
UNSURE = ("unknown", "interrupted")


class Entry(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Settings(Entry):
    lease: float


class Request(Entry):
    """One enqueue. Its `number` is also an argument of the task, so every attempt can be traced to it."""

    number: int
    kind: str
    key: int
    sent: float
    answered: float
    outcome: str
    """An Outcome, "unwritten" or "unknown" as the error said, or "interrupted"."""
    delay: float = 0
    batch: int | None = None
    """The first number of the `enqueue_many` that it was part of."""


class Start(Entry):
    process: int
    """Unlike a pid, it is never used again."""
    attempt: int
    time: float
    pid: int
    worker: int
    kind: str
    subject: Any
    """The number of its request. For a task that soloq made: its tick, its batch's numbers, its run and
    place, or the key of a shared step."""
    task_id: str
    fence: int
    retried: int = 0
    tenancy: tuple[str | None, int, tuple[str, ...]] | None = None


class Alive(Entry):
    process: int
    time: float


class End(Entry):
    process: int
    attempt: int
    time: float
    how: str
    """done, fatal (it is to be archived), again (it asked for a retry or a snooze) or stopped."""


class Result(Entry):
    """What a waiter got, or what Redis had at the end, with the message of the task's progress."""

    number: int
    value: Any
    progress: str | None = None


class RunResult(Entry):
    number: int
    task_id: str
    value: Any


class Told(Entry):
    """A call that the operator made of the ledger of effects."""

    time: float
    method: str
    arguments: list


class GivenBack(Entry):
    """Tasks that were claimed ahead, and went back to their queue unstarted."""

    ids: list[str]


class QuickStart(Entry):
    id: str
    pid: int = 0
    retried: int = 0


class QuickKill(Entry):
    """The tasks that a process held, and had not begun, when it was killed."""

    ids: list[str]


class Burst(Entry):
    """Quick tasks, and those of them that were archived."""

    ids: list[str]
    archived: list[str]


class Skipped(Entry):
    """How many ticks the schedule owns up to."""

    count: int


class Cancel(Entry):
    """Of the tag that the tagged tasks of this key have."""

    key: int
    began: float
    ended: float


class Cancelled(Entry):
    """A task that the archive listed under its tag at the end."""

    number: int
    task_id: str


class Fault(Entry):
    """By itself it excuses nothing."""

    name: str
    began: float
    ended: float


class Kill(Entry):
    cause: str
    began: float
    ended: float
    pids: list[int]


class Absence(Entry):
    """A time in which a worker could not renew its leases."""

    cause: str
    began: float
    ended: float
    how: Literal["frozen", "partition", "outage"]
    worker: int | None = None
    """None stands for all."""


class ClockStep(Entry):
    time: float
    seconds: float


class Ledger:
    def __init__(self, folder=None):
        path = Path(folder or os.environ[FOLDER], f"{os.getpid()}.ledger")
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._encoder = msgspec.json.Encoder()

    def write(self, *entries):
        """One system call, so that a kill loses nothing that was written before it."""
        self._file.write(self._encoder.encode_lines(entries))

    def close(self):
        self._file.close()


def read(folder):
    decode = msgspec.json.Decoder(Union[*Entry.__subclasses__()]).decode
    lines = (line for path in Path(folder).glob("*.ledger") for line in path.read_bytes().split(b"\n")[:-1])
    return list(map(decode, lines))
