"""`python -m soloq` is the `soloq` command."""

from soloq.cli import main

if __name__ == "__main__":
    main(prog_name="soloq")
