"""Streams: a task emits events while it runs, and any process can read them."""
