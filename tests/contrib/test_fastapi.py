"""The FastAPI example, as a project of several modules."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from soloq.testing import isolated

PROJECT = Path(__file__).parents[2] / "examples" / "fastapi_shop"


def test_a_route_enqueues_and_the_worker_in_the_lifespan_runs_it(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    main = import_module("shop.main")
    with isolated(main.app), TestClient(main.api) as web:
        first = web.post("/orders/7/invoice").json()
        assert web.get(f"/invoices/{first['job']}").json() == {"file": "invoice-7.pdf"}
        assert web.post("/orders/7/invoice").json() == {"job": first["job"], "outcome": "duplicate"}
        assert web.get("/invoices/unknown").status_code == 404


@pytest.mark.parametrize("module", ["shop.tasks", "shop.routes"])
def test_either_side_can_be_imported_first(module):
    assert subprocess.run([sys.executable, "-c", f"import {module}"], cwd=PROJECT).returncode == 0
