import pytest

from soloq import Task
from soloq.presentation import display
from soloq.presentation.recorder import Recorder
from soloq.web import charts


@pytest.mark.parametrize(
    ("data", "kind", "text"),
    [
        (b"", "empty", ""),
        (b'{"a":1.10,"a":[]}', "JSON", '{\n  "a": 1.10,\n  "a": []\n}'),
        (b'{"a":', "text", '{"a":'),
        ("a\n\x1b[2J\u202eb".encode(), "text", "a\n\\x1b[2J\\u202eb"),
        (b"\x00A", "binary", f"000000  {'00 41':<48} .A"),
        (b"\xc3", "binary", f"000000  {'c3':<48} ."),
    ],
)
def test_bytes_are_shown_by_their_kind(data, kind, text):
    assert display.render(data) == display.Rendering(kind, text, False, len(data))


@pytest.mark.parametrize(
    "data",
    [b"[" * 400_000 + b"]" * 400_000, ("x" + "é" * 50_000).encode(), b"[" + b"1," * 900_000 + b"1]"],
    ids=len,
)
def test_huge_or_deep_text_is_cut_and_stays_text(data):
    shown = display.render(data)
    assert (shown.kind, shown.cut) == ("text", True) and len(shown.text) <= 16_000


def test_json_is_laid_out_to_a_limited_depth_and_brackets_in_strings_do_not_count():
    assert display.render(b"[" * 32 + b"]" * 32).kind == "JSON"
    assert display.render(b"[" * 33 + b"]" * 33).kind == "text"
    assert display.render(b'["\\"' + b"[" * 100 + b'"]').kind == "JSON"


@pytest.mark.parametrize(
    "pattern", ["{}" + "x" * 60, "x" * 60 + "{}", "x" * 20 + "{}" + "x" * 40, "x" * 40 + "{}" + "x" * 40]
)
def test_names_are_not_cut_where_they_differ(pattern):
    cut = display.distinct_names(map(pattern.format, "12"), 32)
    assert [digit in cut[pattern.format(digit)] for digit in "12"] == [True, True]
    assert display.distinct_names([pattern], 32)[pattern].count("…") == 1


def test_numbers_are_rounded_into_their_next_unit():
    assert list(map(display.duration, (0, 0.25, 0.9999, 59.7, 200, 3600, 90061))) == [
        *("0s", "250ms", "1s", "1m", "3m 20s", "1h", "1d 1h")
    ]
    assert list(map(display.compact, (0, 0.25, 999.7, 12_345, 10**6))) == ["0", "0.25", "1k", "12.3k", "1M"]
    assert [display.percent(part, 10**4) for part in (0, 1, 10**4)] == ["0%", "<0.1%", "100%"]


def test_a_chart_has_a_round_scale_and_leaves_gaps_open():
    chart = charts.lines([0, 25, 50, 100], [1, 2, 3, 4], {"size": [0, 36, None, 20]})
    assert chart.levels == ["40", "20", "0"]
    assert chart.traces[0].line == "M0.0,100.0 25.0,10.0h0M100.0,50.0h0"


def test_rates_skip_long_pauses_and_queues_that_go(app, hand, advance):
    recorder = Recorder()

    def sample(after):
        advance(after)
        recorder.record_all(app.inspector.stats())
        return recorder.series(None, 300)["processed"]

    app.inspector.pause("other")
    app.client.enqueue(Task("job"))
    hand.settle(*hand.claim())
    sample(0)
    app.inspector.delete_queue("default")
    assert sample(5) == [None, 0]
    assert sample(100) == [None, 0, None, None]
    assert sample(400) == [None]
