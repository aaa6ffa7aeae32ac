"""The search and a task's history in a real browser."""

from playwright.sync_api import expect

from soloq import Task


def test_the_top_box_finds_an_order_and_leads_to_its_history(order, browse):
    page = browse()
    page.locator("#find").fill("1042")
    page.keyboard.press("Enter")
    expect(page.locator("#matches")).to_contain_text("9 tasks")
    expect(page.locator("#tasks tbody tr").last).to_contain_text("payload, partly")
    expect(page.locator("#keys")).to_contain_text("order 1042")
    expect(page.locator("#not-searched")).to_contain_text("no retention")
    expect(page.locator("tr", has_text="fraud")).to_contain_text("after 2 failures")
    page.get_by_role("link", name="fraud").click()
    expect(page.locator("#failures tbody tr")).to_contain_text(["timeout", "order 1042 is locked"])
    page.locator("#find").fill('"REFUND"')
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("no such order")


def test_a_task_that_ends_while_it_is_watched_says_so(client, hand, browse):
    client.enqueue(Task("charge", b'{"order":7}'), task_id="x")
    (attempt,) = hand.claim()
    page = browse("task?queue=default&id=x")
    hand.settle(attempt)
    expect(page.locator("#ended")).to_contain_text("This task has ended")
    expect(page.locator("#payload")).to_contain_text("order")
    expect(page.locator("main button")).to_have_count(0)


def test_a_long_search_shows_its_progress_and_goes_on_by_itself(client, browse, monkeypatch):
    monkeypatch.setattr("soloq.inspector.live_search.BATCHES_PER_SLICE", 3)
    client.enqueue_many(Task("job", b"needle" if n % 1000 == 0 else b"hay") for n in range(3000))
    page = browse()
    first = page.goto("find?text=needle").text()
    assert "so far" in first and "Search progress" in first and "of 3,000" in first
    expect(page.locator("#matches")).to_have_text("3 tasks of 3,000", use_inner_text=True)
