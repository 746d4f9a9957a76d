"""Plans as one HTML page, with no script and nothing to fetch."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape

from torch_torus._cache import readable
from torch_torus._planner import report
from torch_torus._planner.report import ROLES, Plan

_COLOURS = dict(zip(ROLES, ["#3b6fb6", "#e08a1e", "#4a9d6f", "#a974c9"], strict=True))
_LEFT, _TOP, _WIDTH, _HEIGHT = 76, 16, 870, 240
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em; }
h2 { margin-top: 1.6em; border-left: 6px solid #4a9d6f; padding-left: .5em; font-size: 1.2em; }
h2.likely, h2.maybe { border-color: #e08a1e; }
h2.no { border-color: #d04437; }
h3 { font-size: 1em; margin: 1.2em 0 .3em; }
p { margin: .4em 0; }
table { border-collapse: collapse; width: 100%; }
td, th { padding: .2em .8em .2em 0; border-top: 1px solid #8884; text-align: left; }
td { vertical-align: top; overflow-wrap: anywhere; }
td.amount { width: 6em; text-align: right; font-variant-numeric: tabular-nums; }
svg { width: 100%; font-size: 12px; }
svg text { fill: currentColor; }
.key { margin-right: 1.4em; white-space: nowrap; }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
"""


def _label(text: str, x: object, y: str, shift: int, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" dy="{shift}" text-anchor="{anchor}">{text}</text>'


def _chart(plan: Plan) -> Iterator[str]:
    timeline = plan.timeline
    events = timeline["events"]
    shows_capacity = plan.capacity_bytes < 4 * plan.peak_bytes
    ceiling = 1.08 * max(plan.peak_bytes, plan.capacity_bytes if shows_capacity else 1)

    def x(event: int) -> str:
        return f"{_LEFT + _WIDTH * event / events[-1]:.1f}"

    def y(size: float) -> str:
        return f"{_TOP + _HEIGHT * (1 - size / ceiling):.1f}"

    def level(size: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y(size)}h{_WIDTH}" {style}/>'

    yield f'<svg viewBox="0 0 960 {_TOP + _HEIGHT + 26}" role="img" aria-label="Memory timeline">'
    stacks = [
        list(itertools.accumulate(sizes))
        for sizes in zip(*(timeline[role] for role in ROLES), strict=True)
    ]
    for layer, role in reversed(list(enumerate(ROLES))):
        edge = "".join(
            f"V{y(stack[layer])}H{x(end)}" for stack, end in zip(stacks, events, strict=True)
        )
        yield f'<path d="M{_LEFT} {y(0)}{edge}V{y(0)}z" fill="{_COLOURS[role]}"/>'
    for quarter in range(5):
        size = plan.peak_bytes * quarter // 4
        if quarter in (0, 4) or plan.peak_bytes > ceiling / 2:
            yield level(size, 'stroke="#8885"')
            yield _label(readable(size), _LEFT - 6, y(size), 4, "end")
    if shows_capacity:
        yield level(plan.capacity_bytes, 'stroke="#d04437" stroke-width="2" stroke-dasharray="6 4"')
        label = f"capacity, {readable(plan.capacity_bytes)}"
        yield _label(label, _LEFT + 6, y(plan.capacity_bytes), -5, "start")
    for step, (start, end) in enumerate(itertools.pairwise([0, *timeline["step_ends"]]), 1):
        name = "set-up and step 1" if step == 1 else f"step {step}"
        yield f'<path d="M{x(end)} {_TOP}v{_HEIGHT + 6}" stroke="#888"/>'
        yield _label(name, x((start + end) // 2), y(0), 18, "middle")
    yield "</svg><p>"
    for role, colour in _COLOURS.items():
        name = role.replace("_", " ")
        yield f'<span class="key"><i style="background:{colour}"></i>{name}</span>'
    yield "</p>"


def _section(plan: Plan) -> Iterator[str]:
    yield f'<h2 class="{report.answer(plan)}">{escape(report.headline(plan))}</h2>'
    for text in plan.cause, report.speed(plan), plan.estimate_basis, report.compiling(plan):
        if text:
            yield f"<p>{escape(text)}</p>"
    yield "<h3>Memory of one device, launch by launch</h3>"
    yield from _chart(plan)
    for title, rows in report.tables(plan):
        if rows:
            yield f"<h3>{escape(title)}</h3><table>"
            for amount, text in rows:
                yield f'<tr><td class="amount">{escape(amount)}</td><td>{escape(text)}</td></tr>'
            yield "</table>"
    if plan.notes:
        yield "<h3>Notes</h3>"
        yield from (f"<p>{escape(note)}</p>" for note in plan.notes)


def as_html(plans: Sequence[Plan], title: str) -> str:
    heading = f"Plan for {escape(title)}"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{heading}</title><style>{_STYLE}</style><h1>{heading}</h1>",
        "<p>The script was rehearsed with shapes and no data. Nothing ran on a TPU.</p>",
    ]
    if len(plans) > 1:
        parts.append("<table>")
        for number, row in enumerate(report.comparison(plans)):
            tag = "td" if number else "th"
            parts.append(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>")
        parts.append("</table>")
    for plan in plans:
        parts += _section(plan)
    return "\n".join([*parts, "</html>\n"])
