"""`soloq version`."""

from importlib import metadata

import click


@click.command()
def version() -> None:
    """Print soloq's version."""
    click.echo(f"soloq {metadata.version('soloq')}")
