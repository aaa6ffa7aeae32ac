"""`soloq completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    \b
    ~/.bashrc:    eval "$(soloq completion bash)"
    ~/.zshrc:     eval "$(soloq completion zsh)"
    config.fish:  soloq completion fish | source
    """
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "soloq", "_SOLOQ_COMPLETE").source())
