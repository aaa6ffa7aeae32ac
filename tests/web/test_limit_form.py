from playwright.sync_api import expect

from soloq import Limit
from tests.support.workers import burst
from tests.web.browsing import confirm
from tests.web.test_schedule_pages import press


def test_the_form_asks_about_an_unseen_value_refuses_an_ambiguous_number_and_says_what_it_did(app, browse):
    call = app.task(name="call", limit=Limit("api", concurrent=2, rate=5, per=600, by="tenant"))(
        lambda tenant: None
    )
    call.enqueue("acme")
    burst(app)
    page = browse("limit?name=api", expected="400 (Bad Request)")
    toast, value, rate = (
        page.locator("#toast"),
        page.get_by_label("Value of tenant"),
        page.get_by_label("Rate per"),
    )

    def overridden():
        return {each.label: each.rate for each in app.inspector.limit("api").values if each.overridden}

    value.fill("Acme")
    rate.fill("1,5")
    press(page, "Change")
    expect(toast).to_contain_text("'1,5' is not a whole number")
    rate.fill("1,500")
    press(page, "Change")
    expect(page.locator("dialog")).to_contain_text("Did you mean “acme”?")
    assert overridden() == {}
    confirm(page, "Change")
    expect(toast).to_have_text("Changed value “Acme” of limit “api” to 2 at once and 1,500 per 10m.")
    value.fill("acme")
    rate.fill("9")
    press(page, "Change")
    expect(toast).to_have_text("Changed value “acme” of limit “api” to 2 at once and 9 per 10m.")
    assert overridden() == {"Acme": 1500, "acme": 9}

    app.inspector.pause_limit("api")
    expect(page.locator("tr[id^=value-]").get_by_text("limit paused")).to_have_count(2)
