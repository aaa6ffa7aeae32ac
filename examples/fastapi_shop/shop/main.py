from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from shop.queue import app
from shop.routes import router
from soloq import Worker


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with Worker(app):
        yield


api = FastAPI(lifespan=lifespan)
api.include_router(router)
