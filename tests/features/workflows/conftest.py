import pytest

from soloq.features.workflows import bodies, runs
from soloq.testing.queue import IsolatedQueue
from tests.support import workflow_audit


@pytest.fixture(autouse=True, params=["alive", pytest.param("replayed", marks=pytest.mark.long)])
def keeps_bodies(request, monkeypatch):
    """Live bodies are only a cache, so every test must also pass without them."""
    monkeypatch.setattr(bodies, "MOST_IN_TEST_KIT", bodies.MOST_BODIES)
    if request.param == "replayed":
        monkeypatch.setattr(bodies, "MOST_BODIES", 0)
    return request.param == "alive"


@pytest.fixture
def kit(app):
    """The test kit on the test's audited server."""
    return IsolatedQueue(app, None)


@pytest.fixture
def drain(kit):
    return lambda **options: kit.drain(raises=False, **options)


@pytest.fixture
def leftovers(redis):
    return lambda: workflow_audit.leftovers(redis)


@pytest.fixture(params=["default", "other"], ids=["same queue", "another queue"])
def where(request):
    """The queue of the steps. Runs are in the default one."""
    return request.param


@pytest.fixture
def ran():
    return []


def resume(app, handle, rewind_to=None):
    store = app.client.store
    store.run(runs.run_again(store, handle.queue, handle.id, rewind_to=rewind_to))
