from datetime import UTC, datetime

from click.testing import CliRunner
from playwright.sync_api import expect

from soloq import Schedule, Task, Unique
from soloq.cli import main
from tests.support.periodic import advance_to, due, tasks
from tests.support.workers import burst
from tests.web.browsing import button, confirm, rested

SAVE = "Show the next ticks, then save"


def press(page, name):
    rested(page)
    button(page.locator("main"), name).click()


def test_the_pages_show_skipped_ticks_and_then_that_no_worker_is_left(app, advance, visitor):
    advance_to(app, 3600, 1)
    app.schedule("@hourly", Task("report", unique=True), name="report")
    for step in 0, 3600, 3600:
        advance(step)
        due(app)
    (row,) = visitor.open("/schedules").rows()
    assert "skipping" in row[2] and "1 skipped" in row[2]
    advance(3 * 3600)
    page = visitor.open("/schedules").follow("report")
    facts = page.facts()
    assert facts["Status"].startswith("overdue by 2h") and "No process runs this schedule" in page.text
    assert facts["Last enqueued"][:16] < facts["Last tick"][:16]
    assert facts["Skipped ticks"] == "1" and "duplicate" in facts["Last skip"]


def test_a_schedule_is_created_paused_run_backfilled_edited_and_deleted_in_a_browser(app, browse):
    page, toast = browse("schedules"), "#toast"
    page.get_by_role("link", name="New schedule").click()
    typed = {"name": "<b>acme</b>", "type": "report", "spec": "0 9 * * mun", "tz": "Asia/Tokyo"}
    for field, text in typed.items():
        page.fill(f"#schedule-{field}", text)
    page.fill("#schedule-start", "2040-01-01T00:00")
    press(page, SAVE)
    expect(page.locator(toast)).to_contain_text("not a valid day of the week")
    page.fill("#schedule-spec", "0 9 * * mon")
    press(page, SAVE)
    expect(page.locator("dialog")).to_contain_text("Mon 2040-01-02 09:00 JST; Mon 2040-01-09 09:00 JST")
    expect(page.locator("dialog")).to_contain_text("No running worker")
    assert app.inspector.schedules() == []
    confirm(page, "Save")
    expect(page.locator("h1")).to_have_text("<b>acme</b>")

    press(page, "Pause")
    expect(page.locator(toast)).to_have_text("Paused schedule “<b>acme</b>”.")
    press(page, "Run")
    confirm(page, "Run")
    expect(page.locator(toast)).to_contain_text("enqueued task")
    page.get_by_label("From").fill("2020-01-01T00:00")
    page.get_by_label("Up to").fill("2020-02-01T00:00")
    press(page, "Backfill")
    expect(page.locator("dialog")).to_contain_text("Enqueue 4 ticks")
    assert len(tasks(app)) == 1
    confirm(page, "Backfill")
    expect(page.locator("#history tbody tr")).to_have_count(5)

    page.get_by_role("link", name="Edit").click()
    page.fill("#schedule-spec", "@daily")
    press(page, SAVE)
    confirm(page, "Save")
    expect(page.locator("main")).to_contain_text("CRON_TZ=Asia/Tokyo @daily")
    (entry,) = app.inspector.schedules()
    assert (entry.paused, entry.start) == (True, datetime(2039, 12, 31, 15, tzinfo=UTC))
    press(page, "Delete")
    confirm(page, "Delete")
    expect(page.locator("main")).to_contain_text("No schedules")


def test_a_form_does_not_undo_an_edit_that_was_saved_since_it_was_opened(app, browse):
    app.inspector.save_schedule(Schedule("@daily", Task("t"), name="s", tz="Europe/Paris"))
    page = browse("scheduleform?id=s", expected="status of 4")
    page.fill("#schedule-jitter", "10m")
    app.inspector.save_schedule(newer := Schedule("@daily", Task("t"), name="s", tz="Asia/Tokyo"))
    press(page, SAVE)
    expect(page.locator("#toast")).to_contain_text("was changed or deleted meanwhile")
    assert app.inspector.load_schedule("s") == newer


def test_the_list_is_searched_by_name_and_leads_to_the_overdue(app, advance, visitor):
    advance_to(app, 86400, 1)
    for n in range(60):
        app.inspector.save_schedule(Schedule("@hourly" if n == 59 else "@daily", Task("t"), name=f"s{n:02}"))
    assert [len(visitor.open(f"/schedules?{query}").rows()) for query in ("", "page=9", "name=S1")] == [
        50,
        10,
        10,
    ]
    advance(7200)
    (row,) = visitor.open("/schedules").follow("Show them").rows()
    assert row[0].startswith("s59") and row[2].startswith("overdue by")


def test_each_call_has_its_command(app, url):
    def cron(*words, code=0):
        result = CliRunner().invoke(main, ["cron", *words, "--url", url])
        assert result.exit_code == code, result.output
        return result.output

    seen = []
    report = app.task(name="report")(lambda customer="all": seen.append(customer))
    said = cron("save", "s", "0 9 * * *", "-t", "report", "--tz", "Asia/Tokyo", "--end", "2040-01-01")
    assert "Its next ticks" in said and "09:00 JST" in said
    assert "with no change" in cron("save", "s") and "not valid JSON" in cron(
        "save", "s", "-t", "t", "--payload", "{a", code=2
    )
    cron("run", "s")
    cron("save", "s", "0 10 * * *", "-t", "report", "--payload", '{"customer": "acme"}', "--end", "")
    schedule = app.inspector.load_schedule("s")
    assert (schedule.spec, str(schedule.tz), schedule.end) == ("0 10 * * *", "Asia/Tokyo", None)
    assert "until Sat 2039-01-01 00:00 JST" in cron("pause", "s", "--until", "2039-01-01")
    assert "paused, resumes" in cron("list", "S") and "No schedule matches" in cron("list", "x")
    assert "Resumed schedule “s”" in cron("resume", "s")
    assert "Enqueue 2 ticks" in cron("backfill", "s", "2020-01-01", "2020-01-03", code=2)
    cron("backfill", "s", "2020-01-01", "2020-01-03", "--yes")
    burst(app, concurrency=1)
    assert seen == ["all", "acme", "acme"]
    app.inspector.save_schedule(Schedule("@daily", report.using(unique=Unique.latest()).task(), name="s"))
    cron("save", "s", "@hourly", "--queue", "other")
    assert app.inspector.load_schedule("s").task.options.unique == Unique.latest()
    assert "no longer" not in cron("save", "s", "--queue", "default")
    assert "no longer has these options: unique." in cron("save", "s", "-t", "report", "--payload", "{}")
    cron("save", "s", "--tz", "Europe/Paris", "--end", "2039-10-30T01:30Z")
    cron("save", "s", "--jitter", "1m")
    assert app.inspector.load_schedule("s").end.astimezone(UTC) == datetime(2039, 10, 30, 1, 30, tzinfo=UTC)
    assert "until Sun 2039-03-27 03:30 CEST" in cron("pause", "s", "--until", "2039-03-27T02:30")
    cron("delete", "s")
    cron("delete", "s", code=3)
