"""Inspector methods that are written once, as operations, and called from sync or async code."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from soloq.client.client import StoreUser
from soloq.store.connection.operation import Operation
from soloq.store.store import Store

P = ParamSpec("P")
R = TypeVar("R")


class BoundOperation(Generic[P, R]):
    """Call it to block, or await its `aio`."""

    def __init__(self, store: Store, operation: Callable[P, Operation[R]]) -> None:
        self._store = store
        self.operation = operation

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._store.run(self.operation(*args, **kwargs))

    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._store.arun(self.operation(*args, **kwargs))


class operation(Generic[P, R]):
    def __init__(self, method: Callable[Concatenate[Any, P], Operation[R]]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: StoreUser, owner: type) -> BoundOperation[P, R]: ...
    def __get__(self, instance: StoreUser | None, owner: type) -> Self | BoundOperation[P, R]:
        if instance is None:
            return self
        method = self._method.__get__(instance)
        bound: BoundOperation[P, R] = BoundOperation(instance.store, method)
        update_wrapper(bound, method)
        return bound
