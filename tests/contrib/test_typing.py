"""Both type checkers see a task function's parameters and result through soloq."""

import json
import os
import re
import subprocess
import sys

import pytest

PROGRAM = """\
from typing import assert_type

from soloq import App, TaskHandle, Unique, flow

app = App()


@app.task
def plain(user_id: int, reason: str = "edit") -> list[str]:
    return [reason]


@app.task(unique=Unique.latest(by="user_id"), retention=600)
async def reindex(user_id: int) -> int:
    return user_id


async def use() -> None:
    assert_type(plain(1), list[str])
    assert_type(await reindex(1), int)
    assert_type(plain.enqueue(1, reason="new").result(), list[str])
    assert_type(reindex.using(delay=1).enqueue(1), TaskHandle[int])
    assert_type(await (await reindex.aenqueue(1)).aresult(), int)
    assert_type(await flow.first(a=reindex.run(1), b=flow.signal("b", type=int)), tuple[str, int])
    assert_type(await flow.first(a=await flow.start(reindex.run(1)), b=flow.sleep(1)), tuple[str, int | None])
    mixed: tuple[str, int | list[str]] = await flow.first(a=reindex.run(1), b=plain.run(1))
    (await flow.first(a=reindex.run(1), b=flow.sleep(1)))[1].bit_length()  # wrong
    (await flow.first(a=reindex.run(1), b=plain.run(1)))[1].bit_length()  # wrong
    reindex.using(signal=("paid", mixed, 17))
    reindex.using(signal=("paid", mixed, 1.5))  # wrong
    plain.enqueue("one")  # wrong
    plain.enqueue(1, cause="new")  # wrong
    reindex.enqueue()  # wrong
    await reindex.aenqueue("one")  # wrong
    reindex.using(delay=1).task("one")  # wrong
    reindex.using(dealy=1)  # wrong
    reindex.enqueue(1).result().upper()  # wrong
"""


def run(folder, *command):
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", *command, "program.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def mypy_errors(folder):
    return {
        int(line) for line in re.findall(r"^program.py:(\d+): error", run(folder, "mypy", "--strict"), re.M)
    }


def pyright_errors(folder):
    report = json.loads(run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable))
    return {found["range"]["start"]["line"] + 1 for found in report["generalDiagnostics"]}


@pytest.mark.parametrize("errors", [mypy_errors, pyright_errors])
def test_wrong_calls_are_rejected_and_results_are_known(tmp_path, errors):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert errors(tmp_path) == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}
