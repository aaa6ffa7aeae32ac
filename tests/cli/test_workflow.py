import re

import pytest

from tests.support.sample_workflow import Publishing


@pytest.fixture
def publishing(app):
    return Publishing(app)


def test_runs_are_listed_across_queues_with_what_they_wait_for(soloq, publishing):
    assert "No live runs" in soloq("workflow list").stderr
    publishing.start("first", "a")
    publishing.start("other", "b", queue="more")
    publishing.start("second", "c", "d", drain=["default"])

    listed = soloq("workflow list").stdout
    assert re.search("second +default +publish +0 of 2 +waits for 2 of 2 steps: embed", listed)
    assert re.search("other +more +publish +1 of 1 +waits for signal “approved”, and times out in", listed)
    pages = [soloq.json(f"workflow list --size 2 --page {n}") for n in (1, 2)]
    assert [[run["id"] for run in page] for page in pages] == [["second", "other"], ["first"]]
    assert [run["id"] for run in soloq.json("workflow ls -q more --size 0")] == ["other"]


def test_a_failed_fan_out_is_counted_searched_and_run_again(soloq, publishing):
    publishing.broken.add("p7")
    publishing.start("doc", *(f"p{n}" for n in range(40)))

    assert "cannot read p7" in soloq("workflow list -s failed").stdout
    assert re.search(
        "0 +embed +failed .* 40 steps +39 succeeded, 1 failed", soloq("workflow inspect doc").stdout
    )
    assert soloq.json("workflow inspect doc")["stages"][0]["counts"] == {"succeeded": 39, "failed": 1}
    assert [step["number"] for step in soloq.json("workflow steps doc --stage 0 -s failed")] == [7]
    assert "Showing 30 of 40" in soloq("workflow steps doc").stderr
    assert "cannot get signal" in soloq("workflow signal doc approved", exits=4).stderr

    publishing.broken.clear()
    soloq("workflow retry doc")
    assert "has not failed" in soloq("workflow retry doc", exits=4).stderr
    publishing.drain()
    assert len(publishing.embedded) == 40


@pytest.mark.parametrize(
    ("typed", "value"),
    [('{"by": "ada"}', {"by": "ada"}), ("false", False), ("looks good", "looks good"), ("", None)],
)
def test_a_signal_carries_json_or_text(soloq, publishing, typed, value):
    run = publishing.start("doc")
    assert soloq("workflow signal doc approved --value", typed).stderr == ""
    publishing.drain()
    assert run.result(timeout=1) == value


def test_a_doubtful_signal_is_refused_or_pointed_out(soloq, publishing):
    publishing.start("doc")
    assert "starts like JSON" in soloq("workflow signal doc approved -v", "{'by': 1}", exits=2).stderr
    assert "write false" in soloq("workflow signal doc approved -v False", exits=2).stderr
    soloq("workflow signal nonesuch approved", exits=3)
    assert "waits for signal “approved”" in soloq("workflow signal doc aproved").stderr
    assert soloq.json("workflow inspect doc")["unread_signals"] == ["aproved"]


def test_only_force_cuts_the_clean_up_short(soloq, publishing):
    run = publishing.start("doc")
    for _ in range(2):
        soloq("workflow cancel doc")
        publishing.drain()
    assert "was cancelled, and sleeps" in soloq("workflow inspect doc").stdout
    assert soloq.json("workflow cancel doc --force")["id"] == "doc"
    assert run.info().state == "archived"
    soloq("workflow cancel doc", exits=4)


def test_a_step_names_its_runs(soloq, publishing):
    first, _ = (publishing.start(id, "a", drain=["default"]) for id in ("one", "two"))
    shown = soloq("task inspect", first.steps()[0].task_id).stdout
    assert sorted(re.search("Step of +(.*)", shown)[1].split(", ")) == ["one", "two"]
    assert f"{first.steps()[0].task_id} (joined)" in soloq("workflow inspect two").stdout


def test_runs_are_searched_in_every_state(soloq, publishing):
    def found(options):
        return [run["id"] for run in soloq.json(f"workflow list {options}")]

    publishing.broken.add("torn")
    publishing.start("live", "a", tags=["order:17"])
    publishing.start("failed", "torn", tags=["order:17"])

    assert found("--tag order:17") == found("-w pub* --since 1h") == ["failed", "live"]
    assert found("--tag order:17 -s live") == ["live"]
    assert found("--text TORN") == ["failed"]
    assert "No runs match" in soloq("workflow list --until 2020-01-31").stderr
    assert "swap them" in soloq("workflow list --since 1h --until 2h", exits=2).stderr
    assert "is not a time" in soloq("workflow list --since 31/01", exits=2).stderr


def test_a_step_is_shown_whole(soloq, publishing):
    publishing.broken.add("torn")
    publishing.start("doc", "w" * 300, "torn")

    assert f"vector of {'w' * 300}" in soloq("workflow step doc 0").stdout
    assert re.search(
        r'(?s)"page": "torn".*Failed attempts\n#1 at .*Traceback', soloq("workflow step doc 1").stdout
    )
    assert "has no step 2" in soloq("workflow step doc 2", exits=3).stderr
    assert "\\n" not in soloq("workflow inspect doc").stdout
