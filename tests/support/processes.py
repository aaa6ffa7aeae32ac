"""Finds the child processes that a test left running."""

import os
import re
import subprocess
from pathlib import Path

_THREADS = Path("/proc/self/task")
# Servers may be shared by many tests, and multiprocessing keeps its helpers until the interpreter exits.
# A command line also holds the path of the clone, so a mere word in it tells nothing.
_MAY_OUTLIVE_A_TEST = re.compile(
    r"(^|/)(redis|valkey)-(server|sentinel)( |$)"
    r"|from multiprocessing\.(resource_tracker|forkserver) import main"
)


def _from_ps():
    listing = subprocess.Popen(
        ["ps", "-A", "-ww", "-o", "ppid=,pid=,stat=,args="], stdout=subprocess.PIPE, text=True
    )
    for parent, pid, status, command in (
        line.split(None, 3) for line in listing.communicate()[0].splitlines()
    ):
        if int(parent) == os.getpid() and int(pid) != listing.pid and status[0] != "Z":
            yield int(pid), command


def _from_proc():
    """Starting `ps` twice would take longer than most tests do."""
    for thread in _THREADS.iterdir():
        for pid in _read(thread / "children").split():
            # A zombie has no command line.
            if command := _read(Path("/proc", pid, "cmdline")):
                yield int(pid), command.replace("\0", " ").strip()


def _read(path):
    try:
        return path.read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def children():
    """The id and command line of each running child of this process that has to end with its test."""
    found = _from_proc() if (_THREADS / str(os.getpid()) / "children").exists() else _from_ps()
    return {(pid, command) for pid, command in found if not _MAY_OUTLIVE_A_TEST.search(command)}
