"""The pytest fixture `soloq_queue`."""

from __future__ import annotations

from collections.abc import Iterator
from inspect import isfunction
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import pytest

# Every pytest run loads this module, so soloq's own modules are imported only when they are needed.
if TYPE_CHECKING:
    from soloq.app.app import App
    from soloq.testing import IsolatedQueue


def pytest_addoption(parser: pytest.Parser) -> None:
    """Register the setting `soloq_app`."""
    parser.addini("soloq_app", "package.module:name of the App that soloq_queue isolates, or of its getter")


@pytest.fixture
def soloq_app(pytestconfig: pytest.Config) -> App:
    """The app to isolate. Override this fixture, or set `soloq_app` in pytest's configuration."""
    target = pytestconfig.getini("soloq_app")
    if not target:
        pytest.fail(
            'soloq_queue needs your App: set soloq_app = "package.module:app" in the pytest configuration, '
            "or define a fixture soloq_app that returns it",
            pytrace=False,
        )
    found = resolve_name(target)
    app: App = found() if isfunction(found) else found
    return app


@pytest.fixture
def soloq_queue(soloq_app: App) -> Iterator[IsolatedQueue]:
    """An `IsolatedQueue` for the app, with an empty private store for this test."""
    from soloq.testing import isolated

    with isolated(soloq_app) as queue:
        yield queue
