"""One request: what it asks for, and the page that answers it."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import parse_qsl, quote, unquote

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from soloq.errors import UsageError
from soloq.inspector.inspector import Inspector
from soloq.model import secrets, validation
from soloq.model.task_filter import FILTER_FIELDS, TaskFilter
from soloq.presentation import actions as words
from soloq.presentation import blockers, display, servers
from soloq.presentation.recorder import Recorder
from soloq.web.charts import History
from soloq.web.searches import Searches

log = logging.getLogger("soloq.web")

T = TypeVar("T")
Formatter: TypeAlias = Callable[[str, bytes], str]
Handler: TypeAlias = Callable[["DashboardRequest"], Response]

STATIC = Path(__file__).with_name("static")
_NOTICE = "soloq_notice"
_OWN_PAGE = re.compile(r"[a-z]*(\?[!-~]*)?")
_NAME_PART = re.compile(r"[^.:_/]*[.:_/]+|[^.:_/]+")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*"?)(:)?|[-\w.+]+|[^"\w-]+')


class Notice(NamedTuple):
    text: str
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Paging:
    number: int
    size: int
    total: int
    parameter: str = "page"

    @property
    def last(self) -> int:
        return max(1, -(-self.total // self.size))

    @property
    def start(self) -> int:
        return (self.number - 1) * self.size

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.start : self.start + self.size]


class Site:
    """What all requests share."""

    def __init__(
        self,
        inspector: Inspector,
        read_only: bool,
        formatters: Mapping[str, Formatter | None],
        back_link: tuple[str, str] | None,
    ) -> None:
        self.inspector = inspector
        self.read_only = read_only
        self.formatters = formatters
        self.hidden = tuple(part for part, formatter in formatters.items() if formatter)
        self.back_link = back_link
        self.recorder = Recorder()
        self.history = History(inspector)
        self.searches = Searches(inspector.store)
        self.templates = _templates()

    def formatted(self, part: str, type: str, data: bytes) -> bytes:
        data = secrets.masked(data)
        if (formatter := self.formatters[part]) is None:
            return data
        try:
            return formatter(type, data).encode(errors="replace")
        except Exception as error:
            # The formatter may be there to hide secrets, so the stored bytes are no fallback.
            log.exception("format_%s failed for a task of type %r", part, type)
            return f"(format_{part} raised {error.__class__.__name__})".encode()


class DashboardRequest:
    """Names travel in the query, where neither browsers nor proxies tidy away slashes and dots."""

    def __init__(self, site: Site, request: Request, body: bytes = b"") -> None:
        self.site = site
        self.inspector = site.inspector
        self.http = request
        self.form = parse_qsl(body.decode(errors="replace"))
        self.query = {name: value for name, value in request.query_params.items() if value}
        root = request.scope.get("root_path", "")
        self._root = quote(root.rstrip("/"))
        self.name = request.scope["path"].rpartition("/")[2]
        self.wants_json = (
            "soloq_read" in request.path_params or request.headers.get("accept") == "application/json"
        )

    def need(self, name: str) -> str:
        if name not in self.query:
            raise UsageError(f"the address lacks {name}=")
        return self.query[name]

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        given = self.need(name) if default is None else self.query.get(name, default)
        if given not in choices:
            hint = validation.spelling_hint(given[:80], map(str, choices))
            raise UsageError(f"{name} cannot be {validation.brief(given)}. {hint}")
        return given

    def number(self, name: str, default: int) -> int:
        given = self.query.get(name, str(default))
        if not given.isdecimal() or len(given) > 20:
            raise UsageError(f"{name} must be a whole number, not {validation.brief(given)}")
        return int(given)

    def task_filter(self) -> TaskFilter:
        """The filter that the address gives."""
        where = TaskFilter.from_input(self.query)
        if where.text and self.site.formatters["payload"]:
            # Search results would give away, letter by letter, what the formatter hides.
            raise UsageError("this dashboard has format_payload, so it does not search the stored payloads")
        return where

    def paging(self, total: int, size: int, parameter: str = "page") -> Paging:
        """A page past the end is the last one: lists shrink while people read them."""
        return Paging(
            max(1, min(self.number(parameter, 1), Paging(1, size, total).last)), size, total, parameter
        )

    def link(self, page: str, /, **query: object) -> str:
        return f"{self._root}/{_address(page, query)}"

    def here(self, **changes: object) -> str:
        return self.link(self.name, **self.query | changes)

    def action(self, subject: str, do: str, /, **query: object) -> str:
        """Where to post an action that then comes back to this page, or to `back`."""
        return self.link(f"act/{subject}", do=do, **{"back": _address(self.name, self.query)} | query)

    def back(self) -> str:
        page = self.query.get("back", "")
        return f"{self._root}/{page if _OWN_PAGE.fullmatch(page) else ''}"

    def redirect(self, address: str, notice: Notice, *, keep_input: bool = False) -> Response:
        """Answer an action. With `keep_input`, the page's selection and typed text stay for another try."""
        if self.wants_json:
            return JSONResponse({"message": notice.text}, 409 if notice.failed else 200)
        if "x-soloq-action" in self.http.headers:
            # The page's script gets no redirect, so that it can take any for a login page's.
            return JSONResponse(notice._asdict() | {"address": address, "keep_input": keep_input})
        response = RedirectResponse(address, 303)
        kept = quote(f"{notice.failed:d}{display.one_line(notice.text, 400)}", safe="")
        response.set_cookie(_NOTICE, kept, 30, path=f"{self._root}/", httponly=True, samesite="strict")
        return response

    def page(self, template: str, section: str | None, status: int = 200, /, **context: Any) -> Response:
        # A refresh that comes between an action and its redirect must leave the message for that.
        kept = "" if "x-soloq-refresh" in self.http.headers else unquote(self.http.cookies.get(_NOTICE, ""))
        shared = {
            "link": self.link,
            "here": self.here,
            "action": self.action,
            "asset": lambda name: self.link(f"static/{name}", v=_version(name)),
            "formatted": self.site.formatted,
            "formatters": self.site.formatters,
            "query": self.query,
            "section": section,
            "read_only": self.site.read_only,
            "back_link": self.site.back_link,
            "store_name": self.inspector.name,
            "notice": Notice(kept[1:], kept[:1] == "1"),
            "banner": "",
        }
        response = HTMLResponse(self.site.templates.get_template(template).render(shared | context), status)
        if kept:
            response.delete_cookie(_NOTICE, path=f"{self._root}/")
        return response

    def problem(self, status: int, title: str, text: str, *, hint: str = "", banner: str = "") -> Response:
        if self.wants_json:
            return JSONResponse({"message": banner or text}, status)
        return self.page("problem.html", None, status, title=title, text=text, hint=hint, banner=banner)


def _address(page: str, query: Mapping[str, object]) -> str:
    pairs = [f"{_quoted(name)}={_quoted(str(value))}" for name, value in query.items() if value]
    return f"{page}?{'&'.join(pairs)}" if pairs else page


def _quoted(text: str) -> str:
    return text if text.isascii() and text.isalnum() else quote(text, safe="")


@cache
def _version(name: str) -> str:
    return f"{zlib.crc32((STATIC / name).read_bytes()):x}"


def _json_tokens(text: str) -> Iterator[tuple[str, str]]:
    for token in _JSON_TOKEN.finditer(text):
        kind = "key" if token[2] else "string" if token[1] else "literal" if token[0][-1].isalnum() else ""
        yield kind, token[0]


def _shown(value: object) -> object:
    return display.visible(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("soloq.web"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {
        "display": display,
        "words": words,
        "blockers": blockers,
        "server_words": servers,
        "STATES": display.STATES,
        "FILTER_FIELDS": FILTER_FIELDS,
    }
    templates.filters |= {
        "n": "{:,.0f}".format,
        "quoted": _quoted,
        "json_tokens": _json_tokens,
        "name_parts": _NAME_PART.findall,
    }
    # Compiling takes longer than any page, so the first visitor is spared it.
    for name in templates.list_templates():
        templates.get_template(name)
    return templates
