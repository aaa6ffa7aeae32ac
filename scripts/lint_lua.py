"""Lint every Lua script as Redis gets it, and report each problem at its own file and line."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import soloq
from soloq.store.script import AssemblyError, Script, module_path

PACKAGE = Path(soloq.__file__).parent
LONGEST_LINE = 120
LUACHECK = "luacheck --no-config --std lua51 --no-max-line-length --formatter plain --codes"
REDIS_GLOBALS = "redis cjson cmsgpack struct bit KEYS ARGV"


def entry_scripts() -> list[Script]:
    """Every script that the package's Python names."""
    sources = (path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    names = {name for source in sources for name in re.findall(r'\bScript\(\s*"([\w/]+)"', source)}
    return [Script(name) for name in sorted(names)]


def luacheck(scripts: list[Script]) -> Iterator[str]:
    with TemporaryDirectory() as folder:
        for number, script in enumerate(scripts):
            Path(folder, f"{number}.lua").write_bytes(script.source)
        command = [*LUACHECK.split(), folder, "--read-globals", *REDIS_GLOBALS.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    warnings = re.findall(r"(\d+)\.lua:(\d+):\d+: (.*)", done.stdout)
    if done.returncode and not warnings:
        yield f"luacheck failed: {done.stdout}{done.stderr}"
    for number, line, warning in warnings:
        place = scripts[int(number)].locate(int(line))
        # No script uses all of the prelude.
        if not ("prelude.lua" in place and "unused" in warning):
            yield f"{place}: {re.sub(r' on line [0-9]+', '', warning)}"


def exports_of(module: str) -> set[str] | None:
    """The names in the table that the module ends with. None if it returns something else."""
    text = module_path(module).read_text(encoding="utf-8")
    if text.endswith("\nreturn hooks\n"):
        return set(re.findall(r"^function hooks\.(\w+)", text, re.M))
    table = re.search(r"^return \{(.*)\}\n\Z", text, re.M | re.S)
    return set(re.findall(r"(\w+) =", table[1])) if table else None


def feature_of(path: Path) -> str | None:
    parts = path.relative_to(PACKAGE).parts
    return parts[1] if parts[0] == "features" else None


def check_require(path: Path, module: str) -> Iterator[str]:
    """Outside a feature, only its hooks may be required. Its exit hook must be one that no success skips."""
    feature = feature_of(module_path(module))
    if feature in (None, feature_of(path)):
        return
    if module != f"{feature}/hooks":
        yield f"only {feature}/hooks may be required from outside that feature, not {module}"
    elif path == module_path("lifecycle/exit") and feature != "workflows":
        yield f"most successes skip this file: put the hook of {feature} in lifecycle/exit_hooks.lua"


def check_file(path: Path) -> Iterator[str]:
    """What luacheck cannot see: long lines, forbidden requires, and names that a module does not export."""
    text = path.read_text(encoding="utf-8")
    aliases = dict(re.findall(r"local (\w+) = require\('([\w/]+)'\)$", text, re.M))
    for number, line in enumerate(text.splitlines(), 1):
        place, code = f"{path.relative_to(PACKAGE)}:{number}", line.partition("--")[0]
        if len(line) > LONGEST_LINE:
            yield f"{place}: the line is longer than {LONGEST_LINE} characters"
        for module in re.findall(r"require\('([\w/]+)'\)", code):
            yield from (f"{place}: {problem}" for problem in check_require(path, module))
        uses = re.findall(r"require\('([\w/]+)'\)\.(\w+)", code)
        fields = re.findall(r"(?<![\w.])(\w+)\.(\w+)", re.sub(r"'[^']*'", "", code))
        uses += [(aliases[alias], name) for alias, name in fields if alias in aliases]
        for module, name in uses:
            if (exports := exports_of(module)) is not None and name not in exports:
                yield f"{place}: {module} does not export {name}"


def problems() -> list[str]:
    scripts = entry_scripts()
    try:
        used = {path for script in scripts for path in script.files}
    except AssemblyError as error:
        return [str(error)]
    found = {f"{path.relative_to(PACKAGE)}: no script uses it" for path in {*PACKAGE.rglob("*.lua")} - used}
    return sorted({*found, *luacheck(scripts), *(problem for path in used for problem in check_file(path))})


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
