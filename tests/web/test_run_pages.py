import pytest
from pydantic import SecretStr

from soloq import flow
from soloq.web import Dashboard
from tests.support.sample_orders import Orders
from tests.support.sample_workflow import Publishing
from tests.web.visitor import Visitor

ODD = "<b>a/b?c&d#e</b>"


@pytest.fixture
def publishing(app):
    return Publishing(app)


def page_of(visitor, id="doc"):
    return visitor.open("/workflow", queue="default", id=id)


def send(page, **fields):
    return page.visitor.post(page.part("signal").all("form")[0]["action"], fields)


def test_a_run_and_a_shared_step_link_to_each_other(visitor, publishing):
    assert "No live runs" in visitor.open("/workflows").text
    for id in "doc", ODD:
        publishing.start(id, "a", drain=["default"])

    page = visitor.open("/workflows").follow(ODD)
    assert page.part("standing").text == "This run waits for embed."
    assert "joined" in page.part("timeline").text
    step = page.follow("embed").follow("See its task")
    assert {link.text for link in step.part("step-of").all("a")} == {"doc", ODD}
    assert step.follow("doc").follow("See it as a task").follow("See its timeline").facts()["Id"] == "doc"


def test_a_fan_out_is_counted_and_its_failure_is_run_again_once(visitor, publishing):
    publishing.broken.add("p55")
    publishing.start("doc", *(f"p{n}" for n in range(60)))

    page = visitor.open("/workflows", state="failed").follow("doc")
    ((number, _, _, state, _, error),) = page.follow("1 failed").part("steps").rows()
    assert (number, state) == ("55", "failed")
    assert "cannot read p55" in error
    failed = page.follow("1 failed").follow("embed")
    assert "assert page not in" in failed.part("error").all("pre")[-1].text
    assert "\\n" not in page.part("error").text
    assert failed.follow("See its task").follow("doc").all("h1")[0].text == "publish failed"
    assert len(page.follow("59 succeeded").follow("Next").part("steps").rows()) == 9

    publishing.broken.clear()
    assert page.press("Run again").notice.startswith("Queued run “doc” again")
    publishing.drain()
    assert page.press("Run again").part("toast")["class"] == "error"
    assert "waits for signal" in page_of(visitor).part("standing").text
    assert len(publishing.embedded) == 60


def test_two_operators_cannot_both_answer_one_wait(visitor, publishing):
    run = publishing.start("doc")
    page = page_of(visitor)

    assert "starts like JSON" in send(page, name="approved", value='{"by": ').notice
    sent = send(page, name="approved", value="ada")
    assert sent.notice == 'Sent signal “approved” to run “doc” with the value "ada".'
    assert "was not sent" in send(page, name="approved", value="bob").notice
    assert sent.part("timeline").rows()[0][1] == "answered"
    assert "has had a signal “approved” already" in send(sent, name="approved").part("question").text
    assert page_of(visitor).facts().get("Unread signals") == "approved"
    publishing.drain()
    assert run.result(timeout=1) == "ada"


def test_a_signal_is_not_sent_to_a_wait_that_the_run_has_left(visitor, publishing):
    run = publishing.start("doc")
    page = page_of(visitor)
    run.cancel()
    publishing.drain()
    assert "has moved on" in send(page, name="approved").notice


def test_a_cancel_from_a_stale_page_does_not_skip_the_clean_up(visitor, publishing):
    run = publishing.start("doc")
    question = page_of(visitor).press("Cancel")
    assert not run.info().cancel_requested
    for _ in range(2):
        question.press("Cancel run")
        publishing.drain()

    page = page_of(visitor)
    assert "was cancelled, and sleeps" in page.part("standing").text
    assert page.press("Skip clean-up").press("Skip clean-up").all("h1")[0].text == "publish cancelled"


def test_results_go_through_the_formatter_and_a_reader_gets_no_buttons(app, publishing):
    publishing.start("doc", "a")
    visitor = Visitor(Dashboard(app, auth="none", read_only=True, format_result=lambda *_: "hidden"))

    for path in "/workflow", "/steps", "/step", "/api/workflow", "/api/steps":
        text = visitor.http.get(path, params={"queue": "default", "id": "doc"}).text
        assert "hidden" in text or "aGlkZGVu" in text
        assert "vector of" not in text
        assert "dmVjdG9yIG9m" not in text
    assert page_of(visitor).part("main").all("button") == []
    assert visitor.http.get("/api/workflows").json()["total"] == 1
    assert page_of(visitor, "nonesuch").status == 404


def test_a_signal_that_the_run_does_not_wait_for_asks_first(app, visitor, publishing):
    publishing.start("doc")
    question = send(page_of(visitor), name="aproved", value="1")
    assert "does not wait for “aproved”" in question.part("question").text
    assert app.inspector.timeline("default", "doc").unread_signals == []
    assert question.press("Send anyway").facts()["Unread signals"] == "aproved"


def test_runs_are_found_by_workflow_tag_text_and_time(app, visitor, publishing):
    def found(**query):
        return sorted(row[0] for row in visitor.open("/workflows", **query).part("runs").rows())

    publishing.broken.add("torn")
    publishing.start("live", "Invoice 17", tags=["order:17"])
    publishing.start("failed", "torn", tags=["order:17"], queue="more")
    publishing.start("other", "b")

    assert found() == ["live", "other"]
    assert found(tag="order:17") == ["failed", "live"]
    assert found(tag="order:17", state="failed") == found(text="CANNOT READ") == ["failed"]
    assert found(type="pub*", text="invoice", since="1h") == ["live"]
    assert found(type="publish", until="2020-01-01") == found(type="embed") == []
    assert "is not a time" in visitor.open("/workflows", since="lately").text
    assert visitor.http.get("/api/workflows?tag=order:17").json()["total"] == 1
    hiding = Visitor(Dashboard(app, auth="none", format_payload=lambda *_: "hidden"))
    assert "does not search" in hiding.open("/workflows", text="invoice").text


def test_a_waiting_run_has_no_bar_and_a_run_with_no_worker_is_not_ready(visitor, publishing):
    run = publishing.start("doc", "a")
    assert visitor.open("/workflows").all("progress") == []
    run.signal("approved")
    assert visitor.open("/workflows").part("runs").rows()[0][-1] == "cannot go on; its queue has no worker"
    assert "Queue “default” has no worker" in page_of(visitor).text


def test_a_step_opens_whole_with_its_secrets_masked(app, visitor, publishing):
    @app.task(name="fetch", retention=60)
    def fetch(account: str, password: SecretStr) -> str:
        return "line " * 5000 + "the end"

    @app.workflow(retention=60)
    async def sync() -> None:
        await fetch.run("acme", SecretStr("hunter2"))

    sync.using(task_id="doc").enqueue()
    publishing.drain()
    step = page_of(visitor).follow("fetch")
    arguments, result = (
        visitor.http.get(step.part(part).all("a")[0]["href"]) for part in ("arguments", "result")
    )
    assert "acme" in step.part("arguments").text
    assert "hunter2" not in step.text + arguments.text
    assert result.json().endswith("the end")
    assert visitor.open("/step", queue="default", id="doc", number=9).status == 404


def test_a_long_run_opens_at_its_newest_steps(app, visitor, publishing):
    @app.workflow(retention=60)
    async def long() -> None:
        for _ in range(130):
            await flow.sleep(0)

    long.using(task_id="doc").enqueue()
    publishing.drain()
    newest = page_of(visitor)
    assert [len(page.part("timeline").rows()) for page in (newest, newest.follow("Earlier"))] == [100, 30]


@pytest.mark.parametrize(
    ("choice", "effects"),
    [("Resume where it failed", ["ship"]), ("Rewind to its first step", ["charge", "ship"])],
)
def test_a_run_that_cleaned_up_asks_how_to_go_on(app, visitor, choice, effects):
    orders = Orders(app)
    orders.broken.add("ship")
    orders.start("cleaning", "doc")
    orders.broken.clear()

    question = page_of(visitor).press("Run again")
    assert "Resuming runs again: ship (failed). Rewinding runs again: charge (succeeded)" in question.text
    for _ in range(2):
        question.press(choice)
        orders.drain()
    assert orders.ledger == ["charge", "refund", *effects]


def test_a_rewind_shows_its_steps_first_and_one_answer_rewinds_once(app, visitor):
    orders = Orders(app)
    orders.start("undoing", "doc")

    question = page_of(visitor).follow("ship").press("Rewind to here")
    assert "Steps that run again: ship (succeeded)." in question.text
    question.press("Rewind")
    orders.drain()
    assert question.press("Rewind").part("toast")["class"] == "error"
    orders.drain()
    assert orders.ledger == ["charge", "ship", "ship"]
    assert ["rewound" in row[0] for row in page_of(visitor).part("timeline").rows()] == [False, True, False]


def test_a_held_run_says_so_and_can_be_ended_by_force(app, visitor):
    orders = Orders(app)
    orders.hold()

    page = visitor.open("/workflows").follow("Held 1").follow("order")
    assert page.all("h1")[0].text == "waiting held"
    assert "flow.changed" in page.part("advice").text
    page.press("Cancel").press("Cancel run")
    orders.drain()
    ended = page_of(visitor, "order").press("Skip clean-up").press("Skip clean-up")
    assert (ended.all("h1")[0].text, orders.ledger) == ("waiting cancelled", ["charge", "refund"])


def test_a_step_that_is_gone_still_has_its_arguments_and_failed_attempts(app, visitor, publishing):
    errors = ["timed out", "refused"]

    @app.task(name="charge", retry_delay=0)
    def charge(order: int) -> None:
        if errors:
            raise ConnectionError(errors.pop(0))

    @app.workflow
    async def pay() -> None:
        await charge.run(4711)
        await flow.signal("packed", type=int)

    pay.using(task_id="doc").enqueue().signal("packed", "<i>soon</i>")
    publishing.drain()
    page = page_of(visitor)
    assert '“packed” with "<i>soon</i>"' in page.part("set-aside").text
    step = page.follow("2 failed attempts")
    assert [row[-1] for row in step.part("failures").rows()] == [
        "ConnectionError: refused",
        "ConnectionError: timed out",
    ]
    assert "4711" in step.part("arguments").text
    assert "See its task" not in step.text


def test_one_answer_does_not_charge_an_undone_run_twice(app, visitor):
    orders = Orders(app)
    orders.broken.add("ship")
    orders.start("undoing", "doc")

    question = page_of(visitor).press("Run again")
    assert "Steps that run again: charge (undone), ship (failed)." in question.text
    question.press("Run again")
    orders.drain()
    assert "The run has gone on since you were asked" in question.press("Run again").text
    orders.drain()
    assert orders.ledger == ["charge", "refund"] * 2
