"""The live terminal view. It only reads, and needs the extra `soloq[dash]`."""

from soloq.dash.app import Dash

__all__ = ["Dash"]
