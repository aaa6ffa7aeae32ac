"""Helpers for tests that use the `browse` fixture."""

QUIET = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def confirm(page, name):
    """Press a button of the dialog, as a new press even if the last one was on the same spot."""
    page.wait_for_function("() => performance.now() > (lastPress?.guardedUntil ?? 0)")
    button(page.locator("dialog"), name).click()


def refreshed(page):
    """Wait until the page has dealt with an answer that it asked for after now."""
    page.wait_for_function(f"() => latest >= {page.evaluate('latest') + 2}")
