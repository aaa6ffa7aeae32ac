"""The benchmark harness works and judges rightly. Nothing here depends on how fast anything is."""

import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import page, report
from benchmarks.__main__ import main
from benchmarks.environments import ROOT, BenchError, catalog
from benchmarks.lab import Lab
from benchmarks.results import Cell, Results
from benchmarks.rows import Measurement, Row
from benchmarks.run import measure
from benchmarks.suites import ROWS, interfaces, workflows


@pytest.fixture
def soloq():
    contender = catalog()["soloq"]
    contender.use_this_python()
    return contender


def results_of(row, machine="a laptop", **samples):
    cells = {name: Cell(1, values) for name, values in samples.items()}
    return Results(machine, "2027-01-01", dict.fromkeys(samples, "1.0"), {row: cells})


@pytest.mark.long
def test_a_tiny_run_measures_soloq_and_writes_its_samples(tmp_path, capsys):
    path = tmp_path / "run.json"
    arguments = "--only compare.drain-100,features.latest-drain --contenders soloq --rounds 1 --scale 0.005"

    assert main([*arguments.split(), "--this-python", "--json", str(path)]) == 0

    rows = Results.merged([path]).rows
    for row in ("compare.drain-100", "compare.bulk", "features.latest-drain", "features.plain-drain"):
        assert rows[row]["soloq"].median > 0
    assert "Drain, async no-op, concurrency 100 (scale 0.005)" in capsys.readouterr().out


def test_a_task_that_ran_twice_or_never_is_noticed(soloq, monkeypatch):
    with Lab(soloq, scale=1) as lab:
        lab.prepare(4)
        lab.produce(range(3))
        lab.ledger.runs[0] = 1
        lab.work()
        lab.worker.until(lambda: sum(lab.ledger.runs) == 4, "three tasks to run")

        with pytest.raises(BenchError, match="1 of 3 tasks ran too often"):
            lab.wait(range(3))
        monkeypatch.setattr("benchmarks.lab.STALL", 0)
        with pytest.raises(BenchError, match="1 of 4 tasks to run"):
            lab.wait()


def test_a_failure_costs_only_the_rows_that_it_touches(soloq):
    first, broken, third, unreached = rows = tuple(Row(name, name, "ms") for name in "abcd")

    def run(_lab):
        yield first, 1
        yield broken, lambda: 1 / 0
        yield third, lambda: 3
        raise BenchError("the worker died")

    measure(Measurement(rows, run), soloq, 1, results := Results())

    assert [results.rows[row.id]["soloq"].median for row in rows] == [1, None, 3, None]
    assert "the worker died" in results.rows[unreached.id]["soloq"].error


@pytest.mark.parametrize(
    ("row", "samples", "verdicts", "behind"),
    [
        (
            "compare.drain-100",
            {"soloq": [50, 60, 900], "asynq": [7], "celery": [5], "blitzq": [40]},
            "8x Go: met; 2x Python: **missed**",
            [],
        ),
        (
            "compare.idle-p50",
            {"soloq": [2], "asynq": [500], "celery": [9], "blitzq": [1]},
            "100x Go: met; 1x Python: **missed**",
            ["blitzq (1)"],
        ),
        ("compare.drain-100", {"soloq": [60]}, "8x Go: not compared; 2x Python: not compared", []),
        ("compare.worker-memory", {"soloq": [61]}, "at most 60: **missed**", []),
    ],
)
def test_medians_are_judged_against_the_best_rival(row, samples, verdicts, behind):
    (line,) = report.lines(results_of(row, **samples))

    assert line.verdicts == verdicts
    assert line.rivals_ahead == behind


def test_merging_keeps_the_later_figure_and_refuses_another_machine(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    results_of("compare.bulk", soloq=[1], ardiq=[2]).save(paths[0])
    results_of("compare.bulk", soloq=[3]).save(paths[1])
    results_of("compare.bulk", "a server", soloq=[4]).save(paths[2])

    (line,) = report.lines(Results.merged(paths[:2]))
    assert line.medians == {"soloq": 3, "ardiq": 2}
    with pytest.raises(BenchError, match="another machine"):
        Results.merged(paths)


def test_publishing_replaces_the_tables_and_draws_the_chart(tmp_path):
    copy = tmp_path / "benchmarks.md"
    shutil.copy(ROOT / "docs" / copy.name, copy)

    for rate in (11_111, 22_222):
        page.publish(results_of(page.LEAD, soloq=[rate], ardiq=[44_444]), copy)

    text = copy.read_text()
    assert "| ardiq | 44,400 | 0.5x |" in text
    assert "1 ms away (tasks/s) | 22,200 | ardiq (44,400) |" in text
    assert "**missed**" not in text
    assert page.LEAD not in text
    assert "11,100" not in text
    assert "22,200" in ElementTree.parse(copy.with_suffix(".svg")).getroot().itertext()


def test_the_page_names_rows_and_rivals_that_exist():
    rows, known = {row.id: row for row in ROWS}, catalog()
    assert all(
        known[name].can(rows[row].needs)
        for row, rivals in page.SHOWN.items()
        for name in ("soloq", *rivals.split())
    )


def test_another_checkout_is_really_the_one_that_runs(soloq, tmp_path):
    (package := tmp_path / "src" / "soloq").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('the other checkout')")
    with Lab(soloq.from_checkout(tmp_path), scale=1) as lab:
        lab.prepare(1)
        with pytest.raises(BenchError, match="the other checkout"):
            lab.produce()


def test_row_ids_are_distinct():
    assert len({row.id for row in ROWS}) == len(ROWS)


@pytest.mark.parametrize("option", ["--only", "--contenders", "--merge"])
def test_an_unknown_name_is_refused_before_anything_is_installed(option):
    with pytest.raises(BenchError, match="nonesuch"):
        main([option, "nonesuch"])


@pytest.mark.long
def test_a_tiny_run_measures_workflows(tmp_path):
    path = tmp_path / "run.json"
    rows = "workflows.chains,workflows.fan-out-1000,workflows.waiting-memory"
    arguments = f"--only {rows} --contenders soloq --rounds 1 --scale 0.0002 --this-python"

    assert main([*arguments.split(), "--json", str(path)]) == 0

    assert all(Results.merged([path]).rows[row]["soloq"].median > 0 for row in rows.split(","))


@pytest.mark.long
def test_a_tiny_run_measures_each_feature_through_its_interfaces(soloq):
    results = Results()
    # At this scale, both sizes are the same.
    for measurement in interfaces.MEASUREMENTS[::2]:
        measure(measurement, soloq, 0.001, results)

    cells = [row["soloq"] for row in results.rows.values()]
    assert [cell.error for cell in cells if cell.error or not cell.samples] == []


def test_steps_that_ran_out_of_order_are_noticed():
    assert workflows.ends_of_chains([1, 2, 3, 4, 9, 1, 2, 3, 4, 5]) == [9, 5]
    assert workflows.end_of_fan_out([2, 1, 3]) == 3
    with pytest.raises(BenchError, match="out of order"):
        workflows.ends_of_chains([1, 2, 3, 4, 5, 1, 3, 2, 4, 5])
    with pytest.raises(BenchError, match="joined before"):
        workflows.end_of_fan_out([1, 3, 2])


def test_bullmq_is_a_baseline_of_its_own_and_no_python_queue():
    (drain,) = report.lines(results_of("compare.drain-100", soloq=[60], bullmq=[50], celery=[5]))
    (chains,) = report.lines(results_of("workflows.chains", soloq=[60], bullmq=[100], celery=[500]))

    assert (drain.best_python, chains.verdicts) == ("celery", "2x BullMQ: **missed**")


def test_the_node_lock_file_names_no_registry():
    assert '"resolved"' not in (ROOT / "benchmarks/contenders/bullmq/package-lock.json").read_text()
