"""Keep a search index fresh: few runs however many edits, and the last edit is never missed.

Run it with: SOLOQ_URL=local python examples/search_reindex.py
"""

import asyncio

from soloq import App, Unique, Worker

app = App(defaults={"queue": "search"})
pages: dict[int, str] = {}
index: dict[int, str] = {}
indexing, may_finish = asyncio.Event(), asyncio.Event()


@app.task(unique=Unique.latest(), retention=60)
async def reindex(page_id: int) -> None:
    text = pages[page_id]
    # Stands for a slow search engine.
    indexing.set()
    await may_finish.wait()
    index[page_id] = text
    print(f"indexed {text!r}")


async def save(page_id: int, text: str):
    pages[page_id] = text
    return await reindex.aenqueue(page_id)


async def main() -> None:
    async with Worker(app):
        await save(1, "draft 1")
        await indexing.wait()
        # With unique=True these edits would be refused, and the index would stay at draft 1.
        for draft in range(2, 51):
            handle = await save(1, f"draft {draft}")
        may_finish.set()
        await handle.aresult(timeout=30)
    print("the index is fresh:", index == pages)


if __name__ == "__main__":
    asyncio.run(main())
