"""Task functions, routing, middleware and payload encoding."""

from soloq.app.app import App

__all__ = ["App"]
