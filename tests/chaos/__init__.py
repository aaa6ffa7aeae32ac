"""The fault suite: see `python -m tests.chaos --help`, and docs/guarantees.md for what it shows."""
