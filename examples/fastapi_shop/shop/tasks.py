from shop.queue import app
from soloq import Unique


@app.task(unique=Unique.once_per(3600, by="order_id"), retention=3600, if_duplicate="return")
async def make_invoice(order_id: int) -> str:
    return f"invoice-{order_id}.pdf"
