from fastapi import APIRouter, HTTPException

from shop.tasks import make_invoice
from soloq import TaskNotFoundError

router = APIRouter()


@router.post("/orders/{order_id}/invoice", status_code=202)
async def request_invoice(order_id: int) -> dict[str, str]:
    handle = await make_invoice.aenqueue(order_id)
    return {"job": handle.id, "outcome": handle.outcome}


@router.get("/invoices/{job}")
async def get_invoice(job: str) -> dict[str, str]:
    try:
        return {"file": await make_invoice.handle(job).aresult(timeout=30)}
    except TaskNotFoundError:
        raise HTTPException(404) from None
