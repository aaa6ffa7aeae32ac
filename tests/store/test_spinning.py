"""Staying awake for a reply must cost next to nothing where replies are slow."""

import asyncio

import pytest

from soloq import Client, Task
from soloq.store.connection.async_driver import AsyncConnection
from soloq.store.connection.spinning import SpinTrials
from soloq.store.connection.sync_driver import SyncConnection
from tests.support.proxy import Proxy


def spins_among(requests, trials, *, answered):
    return sum(trials.is_due() and trials.note(answered=answered) is None for _ in range(requests))


def test_spinning_becomes_rare_while_it_fails_and_returns_once_it_works():
    trials = SpinTrials()
    assert spins_among(10_000, trials, answered=False) < 20
    assert spins_among(10_000, trials, answered=True) >= 9000


@pytest.mark.parametrize("kind", [SyncConnection, AsyncConnection])
def test_few_requests_spin_over_a_network(server, monkeypatch, kind):
    notes, note = [], SpinTrials.note

    def noting(self, *, answered):
        notes.append(answered)
        note(self, answered=answered)

    async def enqueue_all():
        for _ in range(60):
            await client.aenqueue(Task("t")) if kind is AsyncConnection else client.enqueue(Task("t"))

    monkeypatch.setattr(SpinTrials, "note", noting)
    with Proxy(server.port, delay=0.002) as proxy, Client(proxy.url) as client:
        asyncio.run(enqueue_all())
    assert notes == [False] * 5
