"""Run with `SOLOQ_URL=local uvicorn shop.main:api`, from the folder above."""
