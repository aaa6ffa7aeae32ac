"""Run producers and workers under faults, and audit what they did."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos import plans, stage

_PROBLEMS_SHOWN = 20


def _show(title, counts):
    print(f"  {title}: {counts.total():,}")
    for name, count in counts.most_common():
        print(f"    {count:>9,}  {name}")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--short", action="store_true", help="one server, and each quick fault once")
    size.add_argument("--sabotage", action="store_true", help="lose Redis's data, so that the audit fails")
    size.add_argument("--only", choices=[plan.deployment for plan in plans.FULL], help="one part of the run")
    options = parser.parse_args(arguments)
    chosen = plans.SHORT if options.short else plans.SABOTAGE if options.sabotage else plans.FULL
    folder, totals = Path(tempfile.mkdtemp(prefix="soloq-chaos-")), Counter()
    for plan in (plan for plan in chosen if options.only in (None, plan.deployment)):
        print(f"{plan.deployment}, seed {options.seed}", flush=True)
        began = time.monotonic()
        report = stage.run(plan, options.seed, folder / plan.deployment)
        _show("enqueues", report.outcomes)
        _show("faults", report.faults)
        print(f"  attempts: {report.attempts:,}")
        _show("reruns, by the fault that explains them", report.reruns)
        _show("overlaps, by the fault that explains them", report.overlaps)
        _show("problems", Counter(problem.partition(":")[0] for problem in report.problems))
        for problem in report.problems[:_PROBLEMS_SHOWN]:
            print(f"    {problem}")
        print(f"  took {time.monotonic() - began:.0f} s", flush=True)
        totals.update(tasks=report.outcomes["created"], faults=report.faults.total())
        totals.update(problems=len(report.problems))
    print(f"{totals['tasks']:,} tasks, {totals['faults']} faults, {totals['problems']} problems")
    if totals["problems"]:
        print(f"The ledgers and logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
