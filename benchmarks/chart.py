"""A bar chart of the main rows, as SVG."""

from html import escape

from benchmarks.report import Line, lines, number
from benchmarks.results import Results
from benchmarks.rows import GO, NODE

SHOWN = ("compare.drain-def-10-1ms", "compare.drain-10-1ms", "compare.drain-def-10", "compare.drain-100")
NAMES_SHOWN = {GO: "Go Asynq", NODE: "BullMQ"}
WIDTH, NAMES, BARS, STEP, MARGIN = 450, 86, 280, 22, 20

# A picture cannot see the theme of the page around it, so it brings its own background.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }
.paper { fill: #fff } .rival { fill: #8c959f } .soloq { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .paper { fill: #0d1117 } .rival { fill: #6e7681 } .soloq { fill: #4493f8 }
}
"""


def panel(line: Line) -> str:
    title = escape(f"{line.label.replace('`', '')} ({line.row.unit})")
    shapes = [f'<text class="title" y="14">{title}</text>']
    for place, (name, value) in enumerate(line.medians.items(), 1):
        top, length = place * STEP + 6, max(1, BARS * value / max(line.medians.values()))
        kind = "soloq" if name == "soloq" else "rival"
        shapes += [
            f'<text y="{top + 12}">{escape(NAMES_SHOWN.get(name, name))}</text>',
            f'<rect class="{kind}" x="{NAMES}" y="{top}" width="{length:.0f}" height="15" rx="2"/>',
            f'<text x="{NAMES + length + 6:.0f}" y="{top + 12}">{number(value)}</text>',
        ]
    return "\n".join(shapes)


def draw(results: Results) -> str:
    shown = sorted(
        (line for line in lines(results) if line.row.id in SHOWN), key=lambda line: SHOWN.index(line.row.id)
    )
    tall = STEP * (2 + max((len(line.medians) for line in shown), default=0))
    width, height = MARGIN + 2 * WIDTH, MARGIN + tall * ((len(shown) + 1) // 2)
    panels = "\n".join(
        f'<g transform="translate({MARGIN + n % 2 * WIDTH} {MARGIN + n // 2 * tall})">\n{panel(line)}\n</g>'
        for n, line in enumerate(shown)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}">\n'
        f"<title>Tasks a second for each queue</title>\n<style>{STYLE}</style>\n"
        f'<rect class="paper" width="{width}" height="{height}" rx="8"/>\n{panels}\n</svg>\n'
    )
