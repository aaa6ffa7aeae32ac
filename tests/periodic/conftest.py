import pytest

from soloq import App
from tests.interop.go import go, go_program, start_go  # noqa: F401


@pytest.fixture
def new_app(url):
    """Makes further apps on the test's store, as other processes would."""
    apps = []
    yield lambda url=url, **options: apps.append(App(url, **options)) or apps[-1]
    for app in apps:
        app.client.close()
