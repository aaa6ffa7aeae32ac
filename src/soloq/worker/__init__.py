"""Claim, run and settle tasks."""
