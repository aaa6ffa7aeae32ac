import base64

import pytest
from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import RedirectResponse

from soloq import Task, UsageError
from soloq.presentation.display import STATES
from soloq.web import Dashboard, Password
from tests.web.visitor import Visitor

PAUSE = "/act/queue?do=pause&queue=default"


def paused(app):
    return app.inspector.queue_info("default").paused


@pytest.mark.parametrize("auth", [None, "", "secret", True, False])
def test_mounting_needs_a_choice_of_authentication(auth):
    with pytest.raises(UsageError, match="choose who may use it"):
        Dashboard("local", auth=auth)


@pytest.mark.parametrize("password", ["", "  ", None])
def test_a_blank_password_is_refused(password):
    with pytest.raises(UsageError, match="blank"):
        Password(password)


def test_a_password_guards_pages_files_and_actions(app):
    app.client.enqueue(Task("job"))
    dashboard = Dashboard(app, auth=Password("sésame:1"))
    for options in {}, {"auth": ("me", "sésame")}, {"headers": {"authorization": "Basic ==a"}}:
        stranger = Visitor(dashboard, **options)
        pages = [stranger.open(path) for path in ("/", "/static/live.js", "/nowhere")] + [
            stranger.post(PAUSE)
        ]
        assert [page.status for page in pages] == [401] * 4
        assert pages[0].response.headers["www-authenticate"].startswith("Basic")
    assert not paused(app)
    Visitor(dashboard, auth=("anyone", "sésame:1")).post(PAUSE)
    assert paused(app)


@pytest.mark.parametrize(("verdict", "status"), [(True, 200), (False, 403), (None, 403), ("no entry", 403)])
def test_only_true_from_a_function_lets_in(app, verdict, status):
    async def decide(request):
        return verdict

    for auth in decide, lambda request: verdict:
        assert Visitor(Dashboard(app, auth=auth)).open().status == status


def test_a_function_may_send_strangers_to_sign_in(app):
    http = Visitor(Dashboard(app, auth=lambda request: RedirectResponse("/login"))).http
    assert http.get("/", follow_redirects=False).headers["location"] == "/login"


def test_without_authentication_only_loopback_and_listed_names_are_answered(app):
    http = Visitor(Dashboard(app, auth="none", allowed_hosts=["Queues.example"])).http
    for host in "localhost:8080", "127.0.0.1", "[::1]:80", "queues.example:443":
        assert http.get("/", headers={"host": host}).status_code == 200
    for host in "other.example", "localhost.other.example", "127.0.0.1@other.example", "localhost:1/x", "":
        response = http.get("/", headers={"host": host})
        assert (response.status_code, "--allow-host" in response.text) == (400, True)


def test_with_a_password_any_name_is_answered_unless_some_are_listed(app):
    for hosts, status in ((), 200), (["queues.example"], 400):
        http = Visitor(Dashboard(app, auth=Password("secret"), allowed_hosts=hosts), auth=("", "secret")).http
        assert http.get("/", headers={"host": "other.example"}).status_code == status


def test_with_a_function_only_loopback_and_listed_names_are_answered(app):
    for hosts, status in ((), 400), (["queues.example"], 200):
        http = Visitor(Dashboard(app, auth=lambda request: True, allowed_hosts=hosts)).http
        assert http.get("/", headers={"host": "queues.example"}).status_code == status


def sign_in(password, given, address="one"):
    header = b"Basic " + base64.b64encode(f":{given}".encode())
    answer = password(
        Request({"type": "http", "headers": [(b"authorization", header)], "client": (address, 1)})
    )
    return 200 if answer is True else answer.status_code


def test_wrong_passwords_are_limited_for_each_address(monkeypatch):
    monkeypatch.setattr("soloq.web.password.monotonic", lambda: now)
    password, now = Password("secret"), 0
    assert {sign_in(password, "outdated") for _ in range(30)} == {401}
    assert [sign_in(password, n) for n in range(10)] == [401] * 9 + [429]
    assert (sign_in(password, "secret"), sign_in(password, "secret", "two")) == (429, 200)
    now = 60
    assert sign_in(password, "secret") == 200


def test_wrong_passwords_from_many_addresses_do_not_lock_out_who_is_signed_in():
    password = Password("secret")
    assert sign_in(password, "secret") == 200
    assert [sign_in(password, "wrong", str(n)) for n in range(101)] == [401] * 100 + [429]
    assert (sign_in(password, "secret"), sign_in(password, "secret", "new")) == (200, 429)


@pytest.mark.parametrize("host", ["*", "https://queues.example", ""])
def test_an_allowed_host_must_be_a_name(host):
    with pytest.raises(UsageError, match="not a host name"):
        Dashboard("local", auth="none", allowed_hosts=[host])


@pytest.mark.parametrize(
    ("headers", "accepted"),
    [
        ({"sec-fetch-site": "same-origin"}, True),
        ({"origin": "http://127.0.0.1"}, True),
        ({"sec-fetch-site": "same-site", "origin": "http://127.0.0.1"}, False),
        ({"sec-fetch-site": "cross-site"}, False),
        ({"origin": "http://127.0.0.1:3000"}, False),
        ({"origin": "null"}, False),
        ({}, False),
    ],
)
def test_an_action_must_come_from_the_dashboards_own_pages(app, visitor, headers, accepted):
    app.client.enqueue(Task("job"))
    assert visitor.http.post(PAUSE, headers=headers).status_code == (200 if accepted else 403)
    assert paused(app) == accepted


def test_a_get_changes_nothing(app, visitor):
    app.client.enqueue(Task("job"))
    assert visitor.open(PAUSE).notice.startswith("Nothing was done.")
    assert not paused(app)


def test_read_only_offers_no_action_and_refuses_each(app, visitor, every_state):
    reader = Visitor(Dashboard(app, auth="none", read_only=True))
    pages = [
        "/",
        "/unique",
        "/task?queue=default&id=retry",
        *(f"/queue?queue=default&state={s}" for s in STATES),
    ]

    def actions(who):
        elements = [element for page in pages for element in who.open(page).all()]
        return {a for e in elements if (a := e["formaction"] or e["action"]) and "/act/" in a}

    before = [app.inspector.task("default", state).state for state in STATES]
    assert actions(reader) == set()
    assert len(offered := actions(visitor)) > 40
    assert {reader.post(action, {"confirmed": "yes"}).status for action in offered} == {403}
    assert [app.inspector.task("default", state).state for state in STATES] == before


def test_every_answer_carries_a_strict_policy(visitor):
    answers = [visitor.http.get(path) for path in ("/", "/static/live.js", "/nowhere")]
    for answer in [*answers, visitor.http.post(PAUSE)]:
        policy = answer.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
    assert answers[0].headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    "back", ["/other.example", "//other.example", "http://other.example", "\\x", "a\r\nb: c"]
)
def test_an_action_returns_only_to_the_dashboard(visitor, back):
    query = {"do": "pause", "queue": "default", "back": back}
    answer = visitor.http.post(
        "/act/queue", params=query, headers={"origin": "http://127.0.0.1"}, follow_redirects=False
    )
    assert answer.headers["location"] == "/"


def test_a_huge_form_is_refused(visitor):
    assert visitor.post("/act/tasks?do=run&queue=default", {"id": "x" * 2**20}).status == 413


def test_the_password_of_redis_is_on_no_page(server):
    page = Visitor(Dashboard(f"redis://nobody:hunter2@{server.address}", auth="none")).open()
    assert page.status == 503
    assert server.address in page.text and "hunter2" not in page.response.text


@pytest.mark.parametrize(("proxy", "mount"), [("", "/admin/my%20queues"), ("/proxy", "/q")])
def test_it_works_under_any_path_in_fastapi(app, every_state, proxy, mount):
    api = FastAPI()
    api.mount(mount.replace("%20", " "), Dashboard(app, auth=Password("secret")))
    visitor = Visitor(api, root_path=proxy, auth=("", "secret"))
    page = visitor.open(proxy + mount).follow("default")
    addresses = {a for e in page.all() if (a := e["href"] or e["src"]) and a != "#main"}
    assert all(address.startswith(f"{proxy}{mount}/") for address in addresses)
    assert {visitor.http.get(address).status_code for address in addresses} == {200}
    assert page.press("Pause").notice == "Paused queue “default”."
