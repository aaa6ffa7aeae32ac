"""Use the dashboard over ASGI as a browser without scripts would: read, follow links, press buttons."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from html.parser import HTMLParser
from threading import Thread

import httpx
import uvicorn

from soloq.web.server import listen
from tests.support.servers import wait_for

HOSTILE = "<img src=x onerror=alert(1)>\"'</pre></textarea><script>alert(2)</script>"
ODD_NAMES = ["a/b/../c", "..", "50% %2F", "q?x=1&y=2#z", " é+日本 ", HOSTILE]
_VOID = {"meta", "link", "img", "input", "wbr"}


class Element:
    def __init__(self, tag, attributes, parent):
        self.tag, self.attributes, self.parent, self.children = tag, dict(attributes), parent, []

    def __getitem__(self, name):
        return self.attributes.get(name)

    def all(self, tag=None):
        inner = [child for child in self.children if isinstance(child, Element)]
        return [e for child in inner for e in (child, *child.all()) if tag in (None, e.tag)]

    def part(self, id):
        (found,) = [element for element in self.all() if element["id"] == id]
        return found

    @property
    def raw(self):
        return "".join(child if isinstance(child, str) else child.raw for child in self.children)

    @property
    def text(self):
        return " ".join(self.raw.split())

    def labelled(self, tag, text):
        return next(element for element in self.all(tag) if element.text == " ".join(text.split()))

    def rows(self):
        return [[cell.text for cell in row.all("td")] for row in self.all("tr") if row.all("td")]

    def facts(self):
        return {name.text: value.text for name, value in zip(self.all("dt"), self.all("dd"), strict=True)}


class Page(Element, HTMLParser):
    def __init__(self, visitor, response):
        Element.__init__(self, None, (), None)
        HTMLParser.__init__(self)
        self.visitor, self.response, self.status, self._open = visitor, response, response.status_code, self
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        self._open.children.append(element := Element(tag, attributes, self._open))
        if tag not in _VOID:
            self._open = element

    def handle_endtag(self, tag):
        assert self._open.tag == tag, f"</{tag}> closes <{self._open.tag}>"
        self._open = self._open.parent

    def handle_data(self, data):
        self._open.children.append(data)

    @property
    def notice(self):
        return self.part("toast").text

    def follow(self, text):
        return self.visitor.open(self.part("main").labelled("a", text)["href"])

    def press(self, text, within="main", picked=()):
        """`picked` are the places of the rows whose boxes are ticked."""
        form = button = self.part(within).labelled("button", text)
        while form.tag != "form":
            form = form.parent
        boxes = [box for box in self.all("input") if box["form"] == form["id"] and box["form"]]
        fields = {}
        for field in [*form.all("input"), *(boxes[place] for place in picked), button]:
            if field["name"]:
                fields.setdefault(field["name"], []).append(field["value"])
        return self.visitor.post(button["formaction"] or form["action"], fields)


class _Direct(httpx.BaseTransport):
    def __init__(self, app, root_path):
        self._inner = httpx.ASGITransport(app, root_path=root_path)

    def handle_request(self, request):
        async def exchange():
            response = await self._inner.handle_async_request(request)
            return httpx.Response(
                response.status_code, headers=response.headers, content=await response.aread()
            )

        # Playwright keeps a loop running in the test's thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, exchange()).result()


class Visitor:
    def __init__(self, app, root_path="", **options):
        transport = _Direct(app, root_path)
        self.http = httpx.Client(
            transport=transport, base_url="http://127.0.0.1", follow_redirects=True, **options
        )

    def open(self, address="/", **query):
        return Page(self, self.http.get(address, params=query or None))

    def post(self, address, fields=None):
        return Page(self, self.http.post(address, data=fields, headers={"sec-fetch-site": "same-origin"}))


@contextmanager
def served(app, **options):
    """The address of `app`, on a free loopback port."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **options))
    with listen("127.0.0.1", 0) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_for(lambda: server.started, "the web server to start")
            yield address
        finally:
            server.should_exit = True
            thread.join(30)
