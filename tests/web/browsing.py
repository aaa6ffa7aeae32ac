"""Helpers for tests that use the `browse` fixture."""

from contextlib import contextmanager, suppress

from playwright.sync_api import Error

from tests.support.servers import wait_for

QUIET = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


@contextmanager
def profile(browser, **options):
    """A context whose pages are left blank. It ends with the browser, since closing one can hang Chromium."""
    context = browser.new_context(**options)
    try:
        yield context
    finally:
        for page in context.pages:
            leave(page)


def leave(page):
    """Stop a page's requests. A navigation that it had begun may interrupt this one."""

    def is_blank():
        with suppress(Error):
            page.goto("about:blank")
            return True

    wait_for(is_blank, "the page to be left")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def rested(page):
    """Wait until a press would not be taken for a repeat of the last. The page may still be loading."""
    page.wait_for_function(
        "() => document.readyState === 'complete' && performance.now() > (lastPress?.guardedUntil ?? 0)"
    )


def confirm(page, name):
    """Press a button of the dialog, as a new press even if the last one was on the same spot."""
    rested(page)
    button(page.locator("dialog"), name).click()


def refreshed(page):
    """Wait until the page has dealt with an answer that it asked for after now."""
    page.wait_for_load_state()
    page.wait_for_function(f"() => latest >= {page.evaluate('latest') + 2}")
