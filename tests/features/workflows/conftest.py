import pytest

from soloq import current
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


class Shop:
    """Steps that note their effects in `ran`. A name in `broken` fails, and one in `slow` waits 100 s."""

    def __init__(self, app, queue, ran):
        self.app, self.broken, self.slow, self.ids = app, set(), set(), []

        @app.task(name="do", queue=queue, max_retry=0)
        def do(name: str) -> str:
            ran.append(name)
            self.ids.append((name, current().id))
            assert name not in self.broken, f"{name} is broken"
            return name.upper()

        self.task = do

    def __call__(self, name, **options):
        return self.task.using(delay=100 * (name in self.slow), **options).run(name)

    def charge(self):
        return self("charge").with_undo(self("refund"))

    def ids_of(self, name):
        return [id for each, id in self.ids if each == name]

    def workflow(self, body, **options):
        return self.app.workflow(**{"name": "order", "retention": 600} | options)(body)


@pytest.fixture
def do(app, where, ran):
    return Shop(app, where, ran)


@pytest.fixture
def wait(kit, drain):
    """Lets some seconds pass, and does what is then due."""

    def wait(seconds):
        kit.advance(seconds)
        drain()

    return wait
