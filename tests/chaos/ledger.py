"""What producers, handlers and faults did, kept outside Redis: a file of JSON lines for each process."""

import os
from pathlib import Path

import msgspec

FOLDER = "SOLOQ_CHAOS_LEDGER"
STORED = ("created", "replaced")


class Request(msgspec.Struct, tag=True, array_like=True):
    """One enqueue. Its `number` is also an argument of the task, so every attempt can be traced to it."""

    number: int
    kind: str
    key: int
    sent: float
    answered: float
    outcome: str
    """An Outcome, or else "unwritten" or "unknown", as the error said."""
    delay: float = 0
    batch: int | None = None
    """The first number of the `enqueue_many` that it was part of."""


class Start(msgspec.Struct, tag=True, array_like=True):
    attempt: int
    pid: int
    time: float
    number: int
    task_id: str


class End(msgspec.Struct, tag=True, array_like=True):
    attempt: int
    pid: int
    time: float
    how: str
    """done, fatal (it is to be archived), again (it asked for a retry or a snooze) or stopped."""


class Fault(msgspec.Struct, tag=True, array_like=True):
    name: str
    began: float
    ended: float
    killed: list[int] = []
    """Processes that it ended. Their attempts may run again."""
    stalled: list[int] = []
    """Processes that it kept from renewing for a lease. Their attempts may also overlap others."""


class Ledger:
    def __init__(self, folder=None):
        path = Path(folder or os.environ[FOLDER], f"{os.getpid()}.ledger")
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115

    def write(self, *entries):
        """One system call, so that a kill loses nothing that was written before it."""
        self._file.write(b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries))

    def close(self):
        self._file.close()


def read(folder):
    decode = msgspec.json.Decoder(Request | Start | End | Fault).decode
    lines = (line for path in Path(folder).glob("*.ledger") for line in path.read_bytes().split(b"\n")[:-1])
    return list(map(decode, lines))
