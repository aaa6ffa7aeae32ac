"""The alert rules and the Grafana board in monitoring/."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from soloq.features.outbox.metrics import OutboxCollector
from soloq.metrics import QueueCollector, TimingsCollector

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "monitoring"
SUFFIXES = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"], "gauge": [""]}


def promtool(*arguments):
    if not (program := shutil.which("promtool") or shutil.which(ROOT / ".tools/bin/promtool")):
        give_up = pytest.fail if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1" else pytest.skip
        give_up("promtool is not installed: run scripts/install-promtool.sh")
    done = subprocess.run([program, *arguments], cwd=FOLDER, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
def test_the_rules_are_valid_and_each_fires_when_it_should():
    promtool("check", "rules", "alerts.yml")
    promtool("test", "rules", "alerts.test.yml")


def test_every_rule_is_tested_and_documented():
    names = re.findall(r"alert: (\w+)", (FOLDER / "alerts.yml").read_text())
    assert names == re.findall(r"- name: (\w+)", (FOLDER / "alerts.test.yml").read_text())
    assert names == re.findall(r"^\| `(Soloq\w+)`", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE)


def test_the_queries_of_the_board_parse(tmp_path):
    panels = json.loads((FOLDER / "grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "5m") for each in panels for target in each["targets"]
    ]
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "board.yml").write_text(json.dumps({"groups": [{"name": "board", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "board.yml")


def test_no_figure_on_the_board_outlives_the_exporter(tmp_path):
    panels = json.loads((FOLDER / "grafana.json").read_text())["panels"]
    targets = {each["title"]: each["targets"][0] for each in panels if each["type"] == "stat"}
    # For a range query, Grafana shows the last value in the range, however old it is.
    assert all(target["instant"] and not target["range"] for target in targets.values())
    expected = {"Redis answers": {"2m": [1], "9m": [0]}, "Overdue schedules": {"2m": [0], "9m": []}}
    checks = [
        {"expr": targets[title]["expr"], "eval_time": at, "exp_samples": [{"value": each} for each in values]}
        for title, by_time in expected.items()
        for at, values in by_time.items()
    ]
    series = [{"series": "soloq_store_up", "values": "1 1 1 stale"}]
    test = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "test.yml").write_text(json.dumps(test))
    promtool("test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize("file", ["alerts.yml", "grafana.json"])
def test_every_metric_that_is_named_is_exported(app, file):
    families = [
        *QueueCollector(app.inspector).collect(),
        *TimingsCollector(list).collect(),
        *OutboxCollector(app).describe(),
    ]
    exported = {family.name + suffix for family in families for suffix in SUFFIXES[family.type]}
    named = set(re.findall(r"\b(?:soloq|asynq)_\w+", (FOLDER / file).read_text()))
    assert len(named) > 15 and named - exported == set()
