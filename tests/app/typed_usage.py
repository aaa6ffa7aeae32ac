"""Never run: test_payloads.py gives it to a type checker, for which each `ignore` must be needed."""

from typing import assert_type

from soloq import App, Task, TaskFailedError, TaskHandle, flow

app = App()


@app.task
def plain(n: int, *, label: str = "") -> list[int]:
    return [n]


@app.task(queue="q", unique=True)
async def waiting(n: int) -> str:
    return str(n)


async def use() -> None:
    assert_type(plain(1), list[int])
    assert_type(await waiting(1), str)
    assert_type(plain.enqueue(1, label="a"), TaskHandle[list[int]])
    assert_type(waiting.using(delay=1).enqueue(1).result(), str)
    assert_type(await (await waiting.aenqueue(1)).aresult(), str)
    assert_type(plain.task(1), Task)
    plain.enqueue("1")  # type: ignore[arg-type]
    waiting.using(delay=1).enqueue()  # type: ignore[call-arg]
    plain.using(dealy=1)  # type: ignore[call-arg]


@app.workflow(retention=60)
async def pipeline(n: int) -> str:
    assert_type(await plain.run(n, label="a"), list[int])
    assert_type(await waiting.using(delay=1).run(n), str)
    assert_type(await flow.all(waiting.run(each) for each in range(n)), list[str])
    assert_type(await flow.all([waiting.run(n)], errors="return"), list[str | TaskFailedError])
    assert_type(await flow.all(plain.run(n), waiting.run(n)), tuple[list[int], str])
    assert_type(await flow.signal("approved", type=bool), bool)
    await plain.run("1")  # type: ignore[arg-type]
    return await pipeline.run(n - 1)


assert_type(pipeline.enqueue(1), TaskHandle[str])


async def follow() -> None:
    for event in plain.enqueue(1).stream(type=int):
        if event.kind == "data":
            assert_type(event.value, int)
    async for each in waiting.enqueue(1).astream(type=list[str]):
        if each.kind == "data":
            assert_type(each.value, list[str])
        elif each.kind == "retry":
            assert_type(each.value, None)
