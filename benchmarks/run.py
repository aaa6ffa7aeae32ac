"""Takes the measurements in interleaved rounds."""

import os
import platform
import re
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.environments import Contender, output
from benchmarks.lab import Lab
from benchmarks.results import Results
from benchmarks.rows import Measurement, Row
from benchmarks.suites import MEASUREMENTS
from tests.support.servers import server_binary


def run(plan: dict[Row, list[Contender]], rounds: int, scale: float, path: Path) -> Results:
    contenders = list({each.name: each for some in plan.values() for each in some}.values())
    versions = {contender.name: contender.version() for contender in contenders}
    server = output(server_binary(), "--version").split()
    today = datetime.now(UTC).date().isoformat()
    results = Results(f"{machine()}, with {server[0]} {server[2].removeprefix('v=')}", today, versions)
    for number in range(rounds):
        # No contender is always the first, or always follows the same one's clean-up.
        order = contenders[::-1] if number % 2 else contenders
        for measurement in MEASUREMENTS:
            if number and measurement.once:
                continue
            for contender in order:
                if any(contender in plan.get(row, ()) for row in measurement.rows):
                    start = time.monotonic()
                    measure(measurement, contender, scale, results)
                    results.save(path)
                    took = time.monotonic() - start
                    name = measurement.rows[0].id
                    print(f"{number + 1}/{rounds} {name} {contender.name}: {took:.1f} s", file=sys.stderr)
    return results


def measure(measurement: Measurement, contender: Contender, scale: float, results: Results) -> None:
    cells = {
        row: results.cell(row.id, contender.name, scale)
        for row in measurement.rows
        if contender.can(row.needs)
    }
    unread = dict(cells)
    try:
        with Lab(contender, scale) as lab:
            for row, reading in measurement.run(lab):
                cell = unread.pop(row)
                try:
                    cell.samples.append(float(f"{reading() if callable(reading) else reading:.5g}"))
                except Exception as error:
                    cell.error = describe(error)
    except Exception as error:
        description = describe(error)
        for cell in (unread or cells).values():
            cell.error = description


def describe(error: Exception) -> str:
    print(text := f"{type(error).__name__}: {error}", file=sys.stderr)
    return text


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    processor = model[1] if model else platform.processor()
    return (
        f"{os.cpu_count()} cores of {processor}, {memory:.0f} GiB, {platform.system()} {platform.machine()}"
    )
