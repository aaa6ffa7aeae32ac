"""Get a request to the right server and its reply back, trying again within a time limit."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Any

from soloq.errors import OutcomeUnknownError, StoreError, StoreFullError, StoreUnavailableError
from soloq.store.connection.operation import (
    Command,
    ConnectionLost,
    ErrorReply,
    Node,
    Operation,
    Send,
    Sleep,
    is_transient,
)
from soloq.store.connection.topology import Topology, ask

_EXPLAINED = {"ASK": "the queue's slot is being migrated", "READONLY": "READONLY: this server is a replica"}
_NO_ANSWER = ErrorReply("CLUSTERDOWN", "no answer from this shard")
_NO_SCRIPTS = re.compile(r"unknown command .?eval|to run the 'eval|undeclared key|bad lua script", re.I)
_SCRIPT_CALLS = b"EVAL", b"EVALSHA"
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
_LAST_TRY = 0.5
# The first timeout of WAIT. It is short, since a replica that does not confirm may now be the primary.
_FIRST_WAIT = 0.2


def _as_resend(call: Command) -> Command:
    """A script's call with its key given twice: see lua/lib/runtime/prelude.lua."""
    verb, script, keys, route, *arguments = call
    return (verb, script, b"2", route, route, *arguments) if keys == b"1" else call


class Link:
    """Sends requests to a store, with redirects, resends and waits for replicas."""

    def __init__(self, topology: Topology, *, name: str, timeout: float, min_replicas: int) -> None:
        self.topology = topology
        self.name = name
        self.timeout = timeout
        self.min_replicas = min_replicas

    def request(
        self,
        key: str,
        commands: Sequence[Command],
        *,
        writes: bool = False,
        replicated: bool = False,
        blocks: float = 0,
        alone: bool = False,
        source: bytes | None = None,
        then: Sequence[Command] = (),
    ) -> Operation[list[Any]]:
        """Pipeline `commands` to the server of `key`. They must be safe to send twice.

        `writes` says that a lost reply leaves the outcome unknown, `replicated` that `min_replicas`
        applies, and `blocks` for how long the server may hold the request. If the last command is EVALSHA,
        `source` is its script. With `alone` it shares no connection. The commands `then` follow in the
        same pipeline, and their replies are dropped.
        Permanent error replies stay in the list of replies: see `raise_on_error`.
        """
        topology = self.topology
        deadline = monotonic() + self.timeout + blocks
        pause = _FIRST_PAUSE
        may_have_run, cause, extended = False, "", False
        answered: list[Any] = []
        while True:
            node = refusal = None
            times_out_at = inf
            try:
                if (now := monotonic()) < topology.alone_until:
                    node, replicas = topology.node, 0
                else:
                    node = yield from topology.locate(key, deadline)
                    replicas = (yield from topology.replicas_to_await(node, deadline)) if writes else 0
                    now = monotonic()
                # Half the limit, so that a reply that never comes leaves time for the resend.
                try_timeout = max(min(deadline - now, self.timeout / 2 + blocks), _FIRST_PAUSE)
                if replicated and self.min_replicas > replicas:
                    replicas = self.min_replicas
                batch = [*commands, *then] if then else commands
                if replicas:
                    wait = min(try_timeout / 2, self.timeout / 4, _FIRST_WAIT + 2 * pause)
                    batch = [*batch, ("WAIT", replicas, int(wait * 1000) + 1)]
                times_out_at = now + try_timeout
                replies: list[Any] = yield Send(node, batch, try_timeout, alone or blocks > 0)
            except ConnectionLost as broken:
                may_have_run = may_have_run or broken.sent
                # An earlier error explains more than a timeout does.
                cause = cause if cause and broken.sent else str(broken)
            else:
                confirmed = replies.pop() if replicas else 0
                for reply in replies:
                    if is_transient(reply):
                        refusal = reply
                        break
                if then:
                    del replies[-len(then) :]
                if refusal is not None:
                    # The rest of the pipeline may have run.
                    may_have_run = may_have_run or type(replies[-1]) is not ErrorReply
                    cause = _EXPLAINED.get(refusal.code) or f"{refusal.code} {refusal.text}"
                elif type(replies[-1]) is ErrorReply:
                    if replies[-1].code != "NOSCRIPT" or source is None:
                        return [*answered, *replies[:-1], replace(replies[-1], after_resend=may_have_run)]
                    answered, commands = replies[:-1], [(b"EVAL", source, *commands[-1][2:])]
                    blocks, source = 0, None
                    deadline = max(deadline, monotonic() + self.timeout / 2)
                    continue
                elif type(confirmed) is int and confirmed >= replicas:
                    return answered + replies if answered else replies
                else:
                    may_have_run = True
                    answer = confirmed.text if type(confirmed) is ErrorReply else confirmed
                    cause = f"replicas that must confirm it: {replicas}; WAIT answered: {answer}"
            if node is not None:
                self.topology.doubt(node, refusal)
            if not extended and monotonic() - times_out_at > self.timeout / 4:
                # It took longer than its timeout, so bytes were moving. Extend the deadline, but only once.
                deadline, extended = deadline + monotonic() - times_out_at, True
            # A last try with no time for its answer could only make a known outcome unknown.
            time_left = deadline - monotonic() - min(self.timeout / 4, _LAST_TRY)
            if time_left <= 0:
                raise self._gave_up(cause, unknown=writes and may_have_run)
            yield Sleep(min(pause * random.uniform(0.5, 1), time_left))
            pause = min(pause * 3, _LONGEST_PAUSE)
            if may_have_run and commands[-1][0] in _SCRIPT_CALLS:
                commands = [*commands[:-1], _as_resend(commands[-1])]

    def scatter(
        self, requests: Sequence[tuple[str, Command]], *, patient: bool = True
    ) -> Operation[list[Any]]:
        """Send each command to the server of its key, in one round trip for each server.

        They must be safe to send twice. Unless `patient`, a shard that cannot answer now does not hold up
        the rest: its replies are errors.
        """
        if not self.topology.sharded and requests:
            return (yield from self.request("", [command for _, command in requests]))
        replies: list[Any] = [None] * len(requests)
        waiting = list(range(len(requests)))
        while waiting:
            yield from self._scatter_once(requests, waiting, replies)
            waiting = [n for n in waiting if is_transient(replies[n])]
            if not patient:
                break
            if waiting:
                # Retry one command until it succeeds. That refreshes the slot map for the others.
                key, command = requests[n := waiting.pop()]
                (replies[n],) = yield from self.request(key, [command])
        return replies

    def _scatter_once(
        self, requests: Sequence[tuple[str, Command]], positions: list[int], replies: list[Any]
    ) -> Operation[None]:
        deadline = monotonic() + self.timeout
        by_node: dict[Node, list[int]] = {}
        for n in positions:
            replies[n] = _NO_ANSWER
        with suppress(ConnectionLost):
            for n in positions:
                by_node.setdefault((yield from self.topology.locate(requests[n][0], deadline)), []).append(n)
        for node, indexes in by_node.items():
            try:
                answers = yield from ask(node, [requests[n][1] for n in indexes], deadline)
            except ConnectionLost:
                self.topology.doubt(node, None)
                continue
            for n, answer in zip(indexes, answers, strict=True):
                replies[n] = answer
                if is_transient(answer):
                    self.topology.doubt(node, answer)

    def request_each(
        self, commands: Sequence[Command], *, patient: bool = True
    ) -> Operation[dict[Node, list[Any]]]:
        """Pipeline `commands`, which name no key, to every primary.

        Unless `patient`, one shard that answers is enough. The replies of a silent one are errors.
        """
        if self.topology.sharded and not patient:
            return (yield from self._await_any(commands))
        # Finding the primaries is a single try, so first wait for the servers as any request does.
        yield from self.request("", [("PING",)])
        try:
            nodes = yield from self.topology.primaries(monotonic() + self.timeout)
        except ConnectionLost as broken:
            raise self._gave_up(str(broken), unknown=False) from None
        replies = {}
        for node in nodes:
            direct = Link(Topology(node), name=repr(node), timeout=self.timeout, min_replicas=0)
            replies[node] = yield from direct.request("", commands)
        return replies

    def _await_any(self, commands: Sequence[Command]) -> Operation[dict[Node, list[Any]]]:
        deadline, pause = monotonic() + self.timeout, _FIRST_PAUSE
        while True:
            try:
                return (yield from self._ask_each(commands))
            except ConnectionLost as broken:
                if (time_left := deadline - monotonic()) <= 0:
                    raise self._gave_up(str(broken), unknown=False) from None
            yield Sleep(min(pause, time_left))
            pause = min(pause * 3, _LONGEST_PAUSE)

    def _ask_each(self, commands: Sequence[Command]) -> Operation[dict[Node, list[Any]]]:
        replies, silence = {}, [_NO_ANSWER] * len(commands)
        for node in (yield from self.topology.primaries(monotonic() + self.timeout)):
            replies[node] = silence
            with suppress(ConnectionLost):
                replies[node] = yield from ask(node, commands, monotonic() + self.timeout)
        if all(answers is silence for answers in replies.values()):
            raise ConnectionLost("no shard answers", sent=False)
        return replies

    def _gave_up(self, cause: str, *, unknown: bool) -> StoreError:
        if unknown:
            return OutcomeUnknownError(
                f"Redis at {self.name} did not confirm a write within {self.timeout:g} s ({cause}), so it "
                "may or may not have taken effect. An enqueue with task_id= or unique= is safe to repeat."
            )
        if cause.startswith("the credential provider"):
            return StoreUnavailableError(
                f"authentication failed for Redis at {self.name}: {cause}. Nothing was written."
            )
        return StoreUnavailableError(
            f"cannot reach Redis at {self.name} within {self.timeout:g} s ({cause}). Nothing was written. "
            "Check the URL, and that the server is running."
        )


def cannot_run_scripts(reply: ErrorReply) -> str:
    # After an unknown command, Redis repeats the arguments.
    answer = reply.text.partition(", with args")[0][:200]
    return (
        f"this server cannot run soloq's Lua scripts ({reply.code} {answer}). They need EVAL, EVALSHA, "
        "Lua 5.1, and keys that a call does not declare. Use Redis 6.2 or later or Valkey, with a user who "
        "may run scripts."
    )


def raise_on_error(reply: Any) -> Any:
    """Return the reply, or raise if it is an error reply."""
    if type(reply) is not ErrorReply:
        return reply
    if reply.code == "OOM":
        raise StoreFullError(
            "Redis is at its maxmemory, so nothing was written. Let workers drain it, or raise the limit. "
            "`soloq queue inspect` shows how much memory each queue holds."
        )
    if reply.code == "MISCONF":
        raise StoreError(
            "Redis refuses writes because it cannot save to its disk (MISCONF). Its log has the cause, such "
            "as a full disk. It takes writes again once a save succeeds."
        )
    if _NO_SCRIPTS.search(reply.text):
        raise StoreError(cannot_run_scripts(reply))
    raise StoreError(f"Redis refused the request: {reply.code} {reply.text}")
