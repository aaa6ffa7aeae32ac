"""The command line: `python -m benchmarks --help`."""

import argparse
import signal
import sys
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import page, report
from benchmarks.environments import ROOT, BenchError, Contender, catalog
from benchmarks.results import Results
from benchmarks.rows import Row
from benchmarks.run import run
from benchmarks.suites import MEASUREMENTS, ROWS

FULL = {"only": "*", "contenders": ",".join(catalog()), "rounds": 3, "scale": 1}
QUICK = {
    "only": "compare.drain-def-10-1ms,compare.drain-def-10,compare.drain-100,compare.idle-p50",
    "contenders": "soloq,asynq,blitzq,mayu",
    "rounds": 1,
    "scale": 0.5,
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="See docs/benchmarks.md.")
    add = parser.add_argument
    add("--quick", action="store_true", help="the main rows and the fastest rivals, in under a minute")
    add("--published", action="store_true", help="the rows and rivals that docs/benchmarks.md shows")
    add(
        "--against",
        type=Path,
        metavar="FOLDER",
        help="compare with another checkout of soloq, not with rivals",
    )
    add("--only", metavar="ROWS", help="suites, row ids or patterns such as 'compare.drain*', with commas")
    add("--contenders", metavar="NAMES", help=f"some of {FULL['contenders']}")
    add("--rounds", type=int, help="how often to measure each row (default 3)")
    add("--scale", type=float, help="multiplies every task count (default 1)")
    add("--json", type=Path, metavar="FILE", help="where to write the samples (.tools/bench/last.json)")
    add("--this-python", action="store_true", help="run soloq as installed here, not in its own environment")
    add("--list", action="store_true", help="print the rows and measure nothing")
    add("--merge", type=Path, nargs="+", metavar="FILE", help="report on earlier runs; later files win")
    add("--publish", action="store_true", help="write the tables and chart into docs/benchmarks.md")
    parser.set_defaults(**(QUICK if parser.parse_args(arguments).quick else FULL))
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    return options


def chosen_rows(patterns: str) -> list[Row]:
    chosen = set()
    for pattern in patterns.split(","):
        if not (found := [row for row in ROWS if row.suite == pattern or fnmatch(row.id, pattern)]):
            raise BenchError(f"No row matches {pattern!r}. --list prints them all.")
        chosen.update(found)
    baselines = {getattr(target, "baseline", None) for row in chosen for target in row.targets}
    # Rows that are measured together are chosen together, or some would lack their best rival.
    return [row for each in MEASUREMENTS if (chosen | baselines) & set(each.rows) for row in each.rows]


def planned(options: argparse.Namespace) -> dict[Row, list[Contender]]:
    """Who takes part in each row. They are installed."""
    known = catalog()
    names = ["soloq"] if options.against else options.contenders.split(",")
    if unknown := [name for name in names if name not in known]:
        raise BenchError(f"No contender is called {unknown[0]!r}. Choose from {', '.join(known)}.")
    chosen = {options.only: names}
    if options.published:
        chosen = {row: {"soloq", *rivals.split()} & set(names) for row, rivals in page.SHOWN.items()}
    plan = {
        row: [each for each in known.values() if each.name in some and each.can(row.needs)]
        for patterns, some in chosen.items()
        for row in chosen_rows(patterns)
    }
    if not (taking_part := {each.name for some in plan.values() for each in some}):
        raise BenchError("None of these contenders takes part in these rows.")
    for name in sorted(taking_part):
        if options.this_python and name == "soloq":
            known[name].use_this_python()
        else:
            known[name].install()
    if options.against:
        before = known["soloq"].from_checkout(options.against)
        plan = {row: [*some, before] for row, some in plan.items()}
    return plan


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    rows = chosen_rows(options.only)
    if options.list:
        print(report.table(["Row", "Work"], [[row.id, row.label] for row in rows]))
        return 0
    if options.merge:
        results = Results.merged(options.merge)
        if options.json:
            results.save(options.json)
    else:
        path = options.json or ROOT / ".tools" / "bench" / "last.json"
        results = run(planned(options), options.rounds, options.scale, path)
    print(report.summary(results))
    if options.publish:
        page.publish(results, ROOT / "docs" / "benchmarks.md")
    return 1 if report.failures(results) else 0


if __name__ == "__main__":
    # As an exception, so that the servers and workers of the current measurement are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The JSON holds what was measured so far.")
