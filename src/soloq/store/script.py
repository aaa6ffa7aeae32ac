"""Assembles a Lua script from the modules that it requires, since Redis has no `require` of its own.

Every module becomes one branch of a single function, which runs that branch on the module's first use.
So a module has its own scope, and a call pays little for a module that it does not reach.
"""

from __future__ import annotations

import json
import re
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from hashlib import sha1
from pathlib import Path
from typing import NamedTuple

from soloq.store import constants

_LUA = Path(__file__).with_name("lua")
_FEATURES = _LUA.parents[1] / "features"
_PRELUDE = "runtime/prelude"
# Comments and strings are matched only to be skipped.
_TOKEN = re.compile(
    r"""--.*|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"
    |(?<![\w.])(?:constants\.(?P<constant>\w+)|(?P<require>require)\b(?:\('(?P<module>[\w/]+)'\))?)""",
    re.VERBOSE,
)
_ERROR_LINE = re.compile(r"@?user_script: ?(\d+)")
_LOADER = """\
local loaded_modules, define_module = {{ {slots} }}, nil
local function require(number)
  local exports = loaded_modules[number]
  if not exports then
    exports = define_module(number)
    loaded_modules[number] = exports
  end
  return exports
end
function define_module(module_number)"""
_FINISH = "end\nend\nlocal reply = define_module(0)\ncommit()\nreturn reply"


class AssemblyError(Exception):
    """A mistake in the Lua sources."""


class _Module(NamedTuple):
    path: Path
    text: str
    requires: dict[str, bool]
    """For each module that it names, whether that is loaded along with it, rather than inside a function."""


class _Assembly(NamedTuple):
    source: str
    starts: list[tuple[int, Path]]
    """The line at which each file starts in it."""


def module_path(name: str) -> Path | None:
    """'limits/wake' is in that feature's own lua/ folder. Any other is in lua/lib/ or lua/."""
    feature, _, rest = name.partition("/")
    paths = _LUA / "lib" / f"{name}.lua", _LUA / f"{name}.lua", _FEATURES / feature / "lua" / f"{rest}.lua"
    return next((path for path in paths if path.is_file()), None)


@cache
def _read_module(path: Path) -> _Module:
    text = path.read_text(encoding="utf-8")
    requires: dict[str, bool] = {}
    for token in _TOKEN.finditer(text):
        if not token["require"] and not token["constant"]:
            continue
        name, problem = token["module"], None
        if token["constant"]:
            if not hasattr(constants, token["constant"]):
                problem = f"store/constants.py has no {token['constant']}"
        elif name is None:
            problem = "write require('folder/module'), with a literal name in single quotes"
        elif module_path(name) is None:
            problem = f"there is no module {name!r}"
        else:
            indented = text[text.rfind("\n", 0, token.start()) + 1] == " "
            requires[name] = requires.get(name, False) or not indented
        if problem:
            line = text.count("\n", 0, token.start()) + 1
            raise AssemblyError(f"{path}:{line}: {problem}")
    return _Module(path, text, requires)


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "{ " + ", ".join(map(_literal, value)) + " }"
    return json.dumps(value, ensure_ascii=False)


def _reachable(entry: str) -> dict[str, _Module]:
    """The prelude, the entry and all that it may require. Nearer ones come first, and so are found sooner."""
    modules: dict[str, _Module] = {}
    names = [_PRELUDE, entry]
    for name in names:
        if (path := module_path(name)) is None:
            raise AssemblyError(f"there is no script {name!r}")
        modules[name] = _read_module(path)
        names += [other for other in modules[name].requires if other not in names]
    return modules


def _check_for_cycles(modules: dict[str, _Module]) -> None:
    eager = {name: [other for other, at_once in m.requires.items() if at_once] for name, m in modules.items()}
    try:
        TopologicalSorter(eager).prepare()
    except CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise AssemblyError(
            f"modules require each other: {cycle}. Move one require into the function that needs it."
        ) from None


def _assemble(entry: str) -> _Assembly:
    modules = _reachable(entry)
    numbers = {name: number for number, name in enumerate(modules, -1)}
    _check_for_cycles(modules)
    lines: list[str] = []
    starts = []

    def resolve(token: re.Match[str]) -> str:
        if (name := token["module"]) is None:
            return _literal(getattr(constants, token["constant"])) if token["constant"] else token[0]
        return f"require({numbers[name]})"

    def add(name: str, text: str) -> None:
        starts.append((len(lines) + 1, modules[name].path))
        lines.extend(_TOKEN.sub(resolve, text).split("\n"))

    add(_PRELUDE, modules[_PRELUDE].text)
    del modules[_PRELUDE]
    lines += _LOADER.format(slots=", ".join(["false"] * (len(modules) - 1))).split("\n")
    for name, module in modules.items():
        lines.append(f"{'if' if name == entry else 'elseif'} module_number == {numbers[name]} then")
        add(name, module.text)
    return _Assembly("\n".join([*lines, _FINISH]), starts)


class Script:
    """An entry script. `replicated` says that `min_replicas=` applies to its calls.

    `adds_tasks` says that it may give a queue its first task, so a call also puts the queue in the list of
    queues. The script cannot, because that key is in another slot.
    """

    def __init__(
        self,
        name: str,
        *,
        writes: bool = True,
        replicated: bool = False,
        adds_tasks: bool = False,
    ) -> None:
        self.adds_tasks = adds_tasks
        self.name = name
        self.writes = writes
        self.replicated = replicated

    @cached_property
    def _assembly(self) -> _Assembly:
        return _assemble(self.name)

    @cached_property
    def source(self) -> bytes:
        return self._assembly.source.encode()

    @property
    def files(self) -> list[Path]:
        """The files that it is made of."""
        return [path for _, path in self._assembly.starts]

    @cached_property
    def sha(self) -> bytes:
        return sha1(self.source, usedforsecurity=False).hexdigest().encode()

    def locate(self, line: int) -> str:
        """The file and line that a line of `source` came from."""
        start, path = max(each for each in self._assembly.starts if each[0] <= max(line, 1))
        return f"{'/'.join(path.parts[-3:])}:{line - start + 1}"

    def with_locations(self, message: str) -> str:
        """An error from Redis, with the files' own line numbers in place of the script's."""
        return _ERROR_LINE.sub(lambda found: self.locate(int(found[1])), message)
