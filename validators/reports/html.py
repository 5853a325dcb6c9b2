"""One HTML file that needs no network and runs no script."""

import html
import re
from collections.abc import Iterator

from gptqkit import __version__
from gptqkit.validators.findings import Report
from gptqkit.validators.reports.heat_maps import HeatMap, heat_maps, heat_of
from gptqkit.validators.reports.sections import Section, sections
from gptqkit.validators.reports.words import VERDICT_COLUMNS, place, printable, verdict_row

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; margin: 2rem auto; padding: 0 1rem; max-width: 76rem }
h1 { font-size: 1.35rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 1.8rem 0 .5rem }
table { border-collapse: collapse } th, td { padding: .35rem .7rem; text-align: left; vertical-align: top }
th { color: #57606a; font-weight: 600 } .engines tr { border-bottom: 1px solid #d8dee4 }
.badge { padding: .1rem .55rem; border-radius: 1rem; color: white; white-space: nowrap; background: #57606a }
.good { background: #1a7f37 } .error { background: #cf222e } .warning { background: #9a6700 }
.finding { margin: .7rem 0; padding: .6rem .9rem; background: #f6f8fa; border-radius: .4rem; overflow-wrap: anywhere }
.finding p { margin: .3rem 0 0 } .quiet { color: #57606a } code { font-size: .9em }
.maps { display: flex; flex-wrap: wrap; gap: 0 3rem } .maps > div { flex: 1 1 30rem; min-width: 0; overflow-x: auto }
.map { font-size: 12px } .map td, .map th { text-align: right; padding: .15rem .5rem; border: 1px solid white }
"""


def _text(value: object) -> str:
    return html.escape(printable(value))


def _prose(value: object) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", _text(value))


def _badge(text: str, kind: str) -> str:
    return f'<span class="badge {kind}">{_text(text)}</span>'


def render(report: Report) -> str:
    body = (
        line for number, section in enumerate(sections(report)) for line in _section(section, heat_maps(report, number))
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>gptqkit report</title>\n<style>{_STYLE}</style>",
            *body,
            f'<p class="quiet">gptqkit {__version__}</p>\n</html>\n',
        ]
    )


def _section(section: Section, maps: list[HeatMap]) -> Iterator[str]:
    yield f"<h1>{_text(section.title)} {_badge(section.outcome, 'good' if section.ok else 'error')}</h1>"
    if section.note:
        yield f"<p>{_text(section.note)}</p>"
    if section.verdicts:
        yield (
            '<h2>Engines</h2><table class="engines"><tr>' + "".join(f"<th>{x}</th>" for x in VERDICT_COLUMNS) + "</tr>"
        )
        for verdict in section.verdicts:
            status = _badge(verdict.status, "good" if verdict.status == "served" else "error")
            cells = (
                status if name == "verdict" else _prose(x)
                for name, x in zip(VERDICT_COLUMNS, verdict_row(verdict), strict=True)
            )
            yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
        yield "</table>"
    yield "<h2>Findings</h2>" + ("" if section.findings else "<p>None.</p>")
    for finding in section.findings:
        yield f'<div class="finding">{_badge(finding.severity, finding.severity)} <b>{finding.rule}</b>'
        yield f"<code>{_text(place(finding))}</code><p>{_prose(finding.message)}</p>"
        yield f'<p class="quiet">Fix: {_prose(finding.fix)}</p></div>'
    yield '<div class="maps">'
    for heat_map in maps:
        yield from _heat_map(heat_map)
    yield "</div>"


def _heat_map(heat_map: HeatMap) -> Iterator[str]:
    measure = heat_map.measure
    yield f'<div><h2>{measure.title}</h2><p class="quiet">{measure.meaning}</p><table class="map">'
    yield "<tr><th>layer</th>" + "".join(f"<th>{_text(kind)}</th>" for kind in heat_map.kinds) + "</tr>"
    for layer in heat_map.layers:
        yield f"<tr><th>{layer}</th>"
        for kind in heat_map.kinds:
            if (layer, kind) not in heat_map.cells:
                yield "<td></td>"
                continue
            module, value = heat_map.cells[layer, kind]
            heat = heat_of(measure, value)
            style = f"background: hsl(215 70% {97 - 72 * heat:.0f}%); color: {'white' if heat > 0.6 else 'inherit'}"
            yield f'<td style="{style}" title="{_text(module)}">{measure.shown(value)}</td>'
        yield "</tr>"
    yield "</table></div>"
