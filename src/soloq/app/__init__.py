"""Task functions, routing, middleware and payload encoding."""
