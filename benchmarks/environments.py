"""Installs each contender by itself under .tools/bench, and says what was installed."""

import json
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent
CONTENDERS = ROOT / "benchmarks" / "contenders"
PYTHON_VERSION = "3.13"
BEFORE = "before"
"""The name of the contender that `--against` adds."""


class BenchError(Exception):
    pass


@dataclass
class Contender:
    name: str
    worker: str
    tasks: int
    offers: list[str]
    settings: str
    distant_tasks: int = 0
    language: str = "python"
    python: str = PYTHON_VERSION
    package: str = ""
    flows: dict[str, Any] = field(default_factory=dict)
    packages: list[str] = field(default_factory=list)
    aside: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.source: Path | None = None
        self.package = self.package or self.name
        self.bin = ROOT / ".tools" / "bench" / self.name / "bin"

    def can(self, needs: frozenset[str]) -> bool:
        return needs <= {self.name, self.package, self.language, *self.offers}

    def command(self, program: str, *arguments: str) -> list[str]:
        if self.language == "node":
            return ["node", str(self.bin / "main.js"), *arguments]
        return [str(self.bin / program), *arguments]

    def producer(self, module: str) -> list[str]:
        if self.language != "python":
            return self.command(self.name, "produce")
        return self.command("python", "-m", "benchmarks.contenders.produce", module)

    def use_this_python(self) -> None:
        self.bin = Path(sys.executable).parent

    def from_checkout(self, checkout: Path) -> Self:
        """soloq as it is in another checkout, in this one's environment."""
        if not (checkout / "src" / "soloq").is_dir():
            raise BenchError(f"{checkout} is not a checkout of soloq: it has no src/soloq.")
        other = replace(self, name=BEFORE)
        other.bin, other.source = self.bin, checkout.resolve() / "src"
        return other

    def install(self) -> None:
        if self.language == "node":
            self._install_node_packages()
            return
        if self.language == "go":
            output("go", "build", "-o", str(self.bin / self.name), ".", folder=CONTENDERS / self.name)
            return
        self._make_environment()
        if self.name == "soloq":
            # pip compiles what it installs for users. An editable install is left as source.
            output(*self.command("python", "-m", "compileall", "-q", "src", "benchmarks"))

    def _install_node_packages(self) -> None:
        shutil.copytree(CONTENDERS / self.name, self.bin, dirs_exist_ok=True)
        stamp, wanted = self.bin / "installed.json", (self.bin / "package-lock.json").read_text()
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"Installing {self.name} in {self.bin.relative_to(ROOT)}", file=sys.stderr)
        output("npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", folder=self.bin)
        stamp.write_text(wanted)

    def _make_environment(self) -> None:
        packages = [*self.packages, "uvloop", "hiredis"]
        home = self.bin.parent
        stamp = home / "installed.json"
        own_metadata = (ROOT / "pyproject.toml").read_text() if self.name == "soloq" else ""
        wanted = json.dumps([self.python, packages, self.aside, own_metadata])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"Installing {self.name} in {home.relative_to(ROOT)}", file=sys.stderr)
        output("uv", "venv", "--clear", "--python", _python(self.python), str(home))
        install = "uv", "pip", "install", "--compile-bytecode", "--python", str(home)
        output(*install, *packages)
        if self.aside:
            output(*install, "--target", str(home / "aside"), *self.aside)
        stamp.write_text(wanted)

    def version(self) -> str:
        if self.source:
            return "another checkout"
        if self.language == "node":
            package = json.loads((self.bin / "node_modules" / self.name / "package.json").read_text())
            return f"{package['version']} on Node {output('node', '--version').removeprefix('v')}"
        if self.language == "go":
            words = output("go", "version", "-m", str(self.bin / self.name)).split()
            return f"{words[words.index('github.com/hibiken/asynq') + 1]} on {words[1]}"
        script = (
            "from importlib.metadata import version; import platform, sys;"
            f"print(version({self.package!r}), 'on Python', platform.python_version() + sys.abiflags)"
        )
        return output(*self.command("python", "-c", script))


def catalog() -> dict[str, Contender]:
    entries = tomllib.loads((CONTENDERS / "catalog.toml").read_text())
    return {name: Contender(name, **entry) for name, entry in entries.items()}


def output(program: str, *arguments: str, folder: Path = ROOT) -> str:
    found = shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)
    if not found:
        raise BenchError(f"The benchmarks need {program}: install it and put it on PATH.")
    done = subprocess.run([found, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"{program} {' '.join(arguments)} failed: {done.stderr.strip()[-1500:]}")
    return done.stdout.strip()


def _python(version: str) -> str:
    # uv does not see a pyenv version that is installed but not selected.
    from_pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    return str(from_pyenv[-1]) if from_pyenv else version
