"""Find the App that "package.module:app" names."""

from __future__ import annotations

import os
from functools import reduce
from importlib import import_module
from typing import TYPE_CHECKING

from soloq.errors import UsageError
from soloq.model import validation

if TYPE_CHECKING:
    from soloq.app.app import App


def split_target(target: str) -> tuple[str, str]:
    """The module and the attribute, which is `app` unless named."""
    module, colon, attribute = target.partition(":")
    attribute = attribute if colon else "app"
    if module.endswith(".py") or os.sep in module:
        dotted = os.path.relpath(module).removesuffix(".py").replace(os.sep, ".").lstrip(".")
        raise UsageError(f"{target!r} names a file. Name its module instead, as in {dotted}:{attribute}")
    if not all(module.split(".")) or not all(name.isidentifier() for name in attribute.split(".")):
        raise UsageError(f"{target!r} does not name an app. Write it as package.module:app")
    return module, attribute


def load_app(target: str) -> App:
    """Whatever the module's own code raises is let through."""
    from soloq.app.app import App

    name, attribute = split_target(target)
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"there is no module {error.name!r} in {os.getcwd()} or on Python's path. Run the command in "
            "your project's folder, or set PYTHONPATH."
        ) from None
    apps = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
    remedy = f"Did you mean {' or '.join(apps)}?" if apps else "Make one there with `app = soloq.App(url)`."
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(f"module {name!r} has no {attribute!r}. {remedy}") from None
    if not isinstance(found, App):
        raise UsageError(f"{target} is {validation.brief(found)}, not a soloq.App. {remedy}")
    found.import_tasks()
    return found
