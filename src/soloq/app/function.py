"""A typed function that can be enqueued."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from functools import cached_property, update_wrapper
from inspect import isawaitable
from pathlib import Path
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, Unpack
from uuid import UUID

from soloq.app.arguments import Arguments, Results, parameters_of
from soloq.app.arguments.keys import without_fields
from soloq.app.arguments.shape import read_shape
from soloq.app.arguments.signature import Signature
from soloq.app.context import CURRENT
from soloq.app.direct_call import DirectCall
from soloq.app.routes import is_async
from soloq.client.client import Client
from soloq.client.handle import TaskHandle
from soloq.client.prepare import REPLAY
from soloq.errors import UsageError
from soloq.features.workflows.step import Step, new_restart, new_step
from soloq.info import Outcome
from soloq.model import celery_names, validation
from soloq.model.options import Options, TaskOptions
from soloq.model.options import task_id as checked_id
from soloq.model.task import Task, trusted_task
from soloq.model.unique import Unique

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C")


def default_name(function: Callable[..., Any]) -> str:
    """`module.function`, where a script's module has the name that importing it would give."""
    if not hasattr(function, "__name__"):
        raise UsageError(f"{validation.brief(function)} has no __name__: give the task one with name=")
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        if spec := getattr(main, "__spec__", None):
            module = spec.name
        elif file := getattr(main, "__file__", None):
            path = Path(file).resolve()
            module = path.stem
            while (path := path.parent).joinpath("__init__.py").exists():
                module = f"{path.name}.{module}"
    return f"{module}.{function.__name__}"


def check_not_a_method(function: Callable[..., Any]) -> None:
    """Refuse an unbound method, because a worker has no instance to call it on."""
    *outer, _ = getattr(function, "__qualname__", "").split(".")
    first = next(iter(parameters_of(function)), None)
    if first in ("self", "cls") and outer and outer[-1] != "<locals>":
        raise UsageError(
            f"{function.__qualname__} takes {first}, which a worker does not have. Make it a function or a "
            "static method that takes the object's id, or pass a bound method: app.task(instance.method)"
        )


class Definition:
    """What a task function's calls share, whatever their options."""

    is_workflow = False

    def __init__(
        self, client: Client, name: str, function: Callable[..., Any], aliases: Sequence[str] = ()
    ) -> None:
        check_not_a_method(function)
        self.client = client
        self.name = name
        self.first_type = aliases[0] if aliases else name
        self.names = (name, *aliases)
        self._function = function
        self.parameters = parameters_of(function)
        # A plain attribute is quicker to look up than a cached property.
        self.write_call = self._write_first_call

    @cached_property
    def arguments(self) -> Arguments:
        arguments = Arguments(self.name, self._function)
        if self.is_workflow:
            arguments.reader.sort_sets()
        return arguments

    def _write_first_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[bytes, str | None]:
        self.write_call = self.arguments.writer.write
        return self.write_call(args, kwargs)

    @cached_property
    def results(self) -> Results:
        return Results(self.name, self._function)

    @cached_property
    def payload_is_key(self) -> bool:
        return self.arguments.keys.payload_is_key and self.first_type == self.name

    def call_instead(self, function: Callable[..., Any]) -> None:
        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return await value if isawaitable(value) else value

        needs_wrapper = is_async(self._function) and not is_async(function)
        self.arguments.reader.call_instead(awaitable if needs_wrapper else function)

    def check_key(self, unique: Unique) -> None:
        unique.check_fits(f"task {self.name!r}", self.parameters)

    def key_forms(self, payload: bytes, by: Collection[str] | None) -> tuple[bytes, bytes]:
        return self.arguments.keys.of(payload, by)

    def read_arguments(self, payload: bytes, shape: str | None = None) -> Mapping[str, Any]:
        return self.arguments.reader.read(payload, shape)

    def read_result(self, result: bytes) -> Any:
        return self.results.read(result)

    def step(self, task: Task) -> Step[Any]:
        """One of its tasks as a workflow's step."""
        passed = canonical = task.payload
        if not self._payload_is_canonical:
            spelt, canonical = self.key_forms(task.payload, None)
            passed = without_fields(spelt, read_shape(task.shape).defaults)
        return new_step(task, passed, self._reader, self._function, canonical, self.names)

    @cached_property
    def _payload_is_canonical(self) -> bool:
        """Whether equal calls always have one payload, as with only text, integers and lists."""
        signature = Signature(self.name, self._function, None)
        return not signature.optional and not any(
            each.respells or each.has_dicts or each.has_models or each.has_sets
            for each in signature.codecs.values()
        )

    @cached_property
    def _reader(self) -> Callable[[bytes], Any]:
        """One for all steps."""
        return self._read_stored

    def _read_stored(self, result: bytes) -> Any:
        return self.results.read_for_body(result or b"null")


@celery_names.explaining_attributes("a task function", celery_names.TASK_ATTRIBUTES)
class Enqueuer(Generic[P, R]):
    """A task function with options applied, as `using` returns it. `R` is the type of its result."""

    def __init__(self, definition: Definition, options: Options) -> None:
        if isinstance(options.unique, Unique):
            definition.check_key(options.unique)
        if options.fair and not options.fair_key:
            options.fair.check_fits(f"task {definition.name!r}", definition.parameters)
        if options.signal and not definition.is_workflow:
            raise UsageError(f"signal= is for an @app.workflow, and {definition.name!r} is a plain task")
        self.definition = definition
        self.options = options

    @property
    def name(self) -> str:
        """The task type that it is enqueued under."""
        return self.definition.name

    def using(self, **options: Unpack[TaskOptions]) -> Enqueuer[P, R]:
        """Return a copy with other options, as in `send.using(delay=60).enqueue(42)`.

        Args:
            **options: `TaskOptions`, which override those of the function.
        """
        return Enqueuer(self.definition, self.options.updated(options))

    def task(self, /, *args: P.args, **kwargs: P.kwargs) -> Task:
        """Build a `Task` from these arguments without enqueueing it, for `enqueue_many` or a schedule."""
        definition = self.definition
        payload, shape = definition.write_call(args, kwargs)
        return trusted_task(definition.name, payload, self.options, definition, shape)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskHandle[R]:
        """Enqueue a call with these arguments, and return its `TaskHandle`.

        All arguments go to the function. To set options, call `using` first.

        Raises:
            PayloadError: The arguments do not fit the function's signature, or are too large.
            DuplicateTaskError: Another task holds its uniqueness key.
            TaskIDConflictError: Another task has its `task_id`.
            StoreError: Redis refused the task, or could not be reached.
        """
        return self.definition.client.enqueue(self.task(*args, **kwargs))

    def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, TaskHandle[R]]:
        """Like `enqueue`, for async code."""
        return self.definition.client.aenqueue(self.task(*args, **kwargs))

    def run(self, /, *args: P.args, **kwargs: P.kwargs) -> Step[R]:
        """Make this call a step of a workflow. Await it for its result, or pass it to `flow.all`."""
        return self.definition.step(self.task(*args, **kwargs))

    def restart(self, /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[NoReturn]:
        """Await this in a workflow's body to start its run over, with these arguments and an empty journal.

        The run keeps its id, key, tags, deadline, stream and unread signals. Its undos are dropped.
        """
        return new_restart(self.task(*args, **kwargs), self.definition.names)

    def arguments(self, task: Task) -> Mapping[str, Any]:
        """Decode a `Task` of this function into its arguments by name. Use it in aggregators and hooks."""
        return self.definition.read_arguments(task.payload, task.shape)

    def handle(self, task_id: str | int | UUID) -> TaskHandle[R]:
        """Return a handle to a call that was enqueued elsewhere, in this function's queue."""
        definition, id = self.definition, checked_id(task_id)
        return TaskHandle(definition.client.store, id, self.options.queue, Outcome.CREATED, definition)


class TaskFunction(Enqueuer[P, R], Generic[P, R, C]):
    """A function under `@app.task` or `@app.workflow`.

    `f.enqueue(...)` sends the call to a worker. `f(...)` still runs the function here and now.
    """

    def __init__(self, definition: Definition, options: Options, function: Callable[P, C]) -> None:
        update_wrapper(self, function)
        super().__init__(definition, options)
        self.function = function

    def __setattr__(self, name: str, value: Any) -> None:
        """A test that patches `function` means workers to call the patch too."""
        if name == "function" and name in vars(self):
            self.definition.call_instead(value)
        super().__setattr__(name, value)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        if CURRENT.get(None) is not None:
            if (replay := REPLAY.get()) is not None and not self.definition.is_workflow:
                raise replay.misuse(
                    f"a workflow's body called task {self.name!r} directly, which every replay would repeat. "
                    "Write `await task.run(...)`."
                )
            return self.function(*args, **kwargs)
        call = DirectCall(self.name, self.options, lambda: self.task(*args, **kwargs))
        return call.run(self.function, args, kwargs)  # type: ignore[no-any-return]

    def __reduce__(self) -> str:
        """It pickles by name, as a function does."""
        return getattr(self, "__qualname__", self.name)

    def __repr__(self) -> str:
        return f"<task function {self.name!r}>"
