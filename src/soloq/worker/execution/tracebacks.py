"""An error as text that is fit to store: bounded, and valid for Go."""

from __future__ import annotations

import os
import traceback
from types import CodeType, FrameType, TracebackType

from soloq import errors
from soloq.model.secrets import scrubbed
from soloq.worker.execution.attempt import valid_text

_LONGEST_ERROR = 2000
_LONGEST_TRACEBACK = 16000
_OWN_CODE = f"{os.path.dirname(errors.__file__)}/"
_MOST_STACKS = 256
# For these Python shows the source, or suggests a name.
_EXPLAINED = SyntaxError, ImportError, NameError, AttributeError

# Formatting frames is most of what a failure costs, and in an outage all tasks fail in the same place.
_stacks: dict[tuple[tuple[str, CodeType, int], ...], str] = {}


def is_own_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OWN_CODE)


def _stack(frames: TracebackType) -> str:
    places, each = [], frames
    while True:
        code = each.tb_frame.f_code
        places.append((code.co_filename, code, each.tb_lasti))
        if each.tb_next is None:
            break
        each = each.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames)])
    return stack


def _last_lines(error: BaseException) -> str:
    """Python's own formatting is a fifth of what a failure costs, and adds nothing to most errors."""
    if isinstance(error, _EXPLAINED) or hasattr(error, "__notes__") or not (text := str(error)):
        return "".join(traceback.format_exception_only(error))
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return f"{module}{kind.__qualname__}: {text}\n"


def traceback_of(error: BaseException, payload: bytes = b"") -> str | None:
    """From where the user's code begins. The secrets of `payload` are masked."""
    frames = error.__traceback__
    while frames is not None and is_own_frame(frames.tb_frame):
        frames = frames.tb_next
    if frames is None and error.__context__ is None:
        return None
    is_alone = (
        error.__cause__ is None and error.__context__ is None and not isinstance(error, BaseExceptionGroup)
    )
    try:
        if frames is not None and is_alone:
            lines = [_stack(frames), _last_lines(error)]
        else:
            lines = traceback.format_exception(type(error), error, frames)
    except Exception:
        # Formatting reads the error's attributes, which may raise.
        lines = [*traceback.format_tb(frames), summary_of(error, payload)]
    return _shortened(scrubbed("".join(lines), payload), _LONGEST_TRACEBACK)


def summary_of(error: BaseException, payload: bytes = b"") -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its text cannot be shown)"
    if isinstance(error, errors.TaskFailedError) and error.traceback:
        # `traceback_of` keeps the other task's traceback.
        text = text.removesuffix(f"\n{error.traceback}".rstrip())
    text = scrubbed(text, payload)
    return _shortened(f"{type(error).__name__}: {text}" if text else type(error).__name__, _LONGEST_ERROR)


def _shortened(text: str, longest: int) -> str:
    if len(text) > longest:
        text = f"{text[: longest // 2]} [... {len(text) - longest} characters ...] {text[-longest // 2 :]}"
    return valid_text(text)
