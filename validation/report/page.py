"""The report as one HTML file, which needs no network and no scripts."""

from collections.abc import Iterable, Iterator, Sequence

from fp8gate.validation.findings import Finding
from fp8gate.validation.report import figures
from fp8gate.validation.report.markup import Markup, join, tag
from fp8gate.validation.report.outcome import COLUMNS, EMULATED, Outcome
from fp8gate.validation.rules import serving

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
STYLE = Markup("""
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: white; max-width: 1020px;
       margin: 24px auto 64px; padding: 0 20px; overflow-wrap: anywhere }
.pass { --ink: #1a7f37; --wash: #e9f7ed } .fail, .error { --ink: #c1121f; --wash: #fdeeee }
.warn, .inconclusive { --ink: #8a5a00; --wash: #fff6dd } .skipped, .emulated { --ink: #656d76; --wash: #f1f3f5 }
header { background: var(--wash); border-left: 6px solid var(--ink); border-radius: 6px; padding: 14px 20px }
h1 { margin: 0; font-size: 26px; color: var(--ink) } header p { margin: 4px 0 } .reason { font-size: 17px }
h2 { font-size: 18px; margin: 30px 0 4px; padding-bottom: 4px; border-bottom: 1px solid #d8dee4 }
.note { color: #59636e; font-size: 13px; margin: 4px 0 8px }
.scroll, .wide { overflow-x: auto } .wide svg { min-width: 720px }
table { border-collapse: collapse; width: 100%; margin-top: 12px; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 5px 12px 5px 0; border-bottom: 1px solid #eaeef2 }
th { color: #59636e; font-weight: 600 } th, td:not(:last-child), .chip { white-space: nowrap }
td[class] { color: var(--ink); font-weight: 600; white-space: nowrap }
.chip { display: inline-block; color: var(--ink); background: var(--wash); border-radius: 4px; padding: 0 6px;
        margin-right: 4px; font-size: 12px }
pre { background: #f6f8fa; border-radius: 6px; padding: 12px; white-space: pre-wrap }
summary { cursor: pointer; font-weight: 600; margin-top: 10px }
figure { margin: 6px 0 } figcaption { font-size: 13px; font-weight: 600 }
.pair { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 0 20px }
.legend { margin: 6px 0 0; font-size: 13px } .legend span { margin-right: 16px }
.legend i { display: inline-block; width: 16px; height: 4px; margin-right: 6px; vertical-align: middle }
svg { width: 100%; display: block } text { font-size: 12px; fill: #424a53 }
.cross { font-size: 22px; text-anchor: middle } .grid { stroke: #eaeef2 }
.level { stroke: #1f2328; stroke-dasharray: 4 3 } .mark { fill: var(--ink) }
.bar { stroke: var(--ink); stroke-width: 4; stroke-linecap: round; opacity: .55 }
.line { fill: none; stroke-width: 1.4; stroke-linejoin: round } .faint { opacity: .2; stroke-width: 1 }
.dashed { stroke-dasharray: 5 4 }
""")


def render_html(outcome: Outcome) -> str:
    verdict = outcome.report.verdict
    sections = [
        _section("Loss curves", figures.losses(outcome), "No arm finished."),
        _section("Gap to BF16", figures.gaps(outcome), "No gap was measured."),
        _section("Layers", figures.layers(outcome), "No FP8 layer was probed."),
        _section("GEMM error against K", figures.gemm_errors(outcome), "No accumulation was modelled."),
        _section("Speed-up", figures.speedups(outcome), "No speed was measured."),
        _section("Trend over commits", figures.trend(outcome), "No earlier flow of this profile was found."),
        _section("Not tested", _untested(outcome), "This report does not say what the flow was asked to do."),
        _section("Reproduce", _reproduction(outcome), "No command was recorded."),
        _section("Every check", _all_findings(outcome.report.findings), "No check ran."),
    ]
    head = tag("head", HEAD, tag("title", f"fp8gate: {verdict}, {outcome.source}"), tag("style", STYLE))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', *_opening(outcome), *sections), lang='en')}\n"


def _opening(outcome: Outcome) -> Iterator[Markup]:
    report, subject = outcome.report, outcome.facts.commit_subject
    scope = f"Profile {outcome.facts.profile or 'unknown'}; {outcome.scope}".removesuffix("; ")
    yield tag(
        "header",
        tag("h1", f"fp8gate: {report.verdict.upper()}"),
        tag("p", outcome.reason, class_="reason"),
        tag("p", scope, "; emulated FP8" if outcome.facts.emulated else "", class_="note"),
        tag("p", outcome.source, f": {subject}" if subject else "", class_="note"),
        class_=report.verdict,
    )
    if outcome.recipes:
        rows = ([tag("td", cell.text, class_=cell.status) for cell in outcome.row(name)] for name in outcome.recipes)
        yield _table(COLUMNS, rows)
    if served := serving.table(report.findings):
        head, *body = served
        yield _table(head, ([*(tag("td", x) for x in row), tag("td", end, class_=end.lower())] for *row, end in body))
    if outcome.recipes and outcome.facts.emulated:
        yield tag("p", EMULATED, class_="note")
    news = [_cells("error", "flow", "", "", error) for error in report.errors] + [_line(each) for each in outcome.news]
    if news:
        yield _table(("status", "subject", "stage", "check", "finding"), news)


def _untested(outcome: Outcome) -> Iterator[Markup]:
    if items := [tag("li", each) for each in outcome.untested()]:
        yield tag("ul", *items)


def _reproduction(outcome: Outcome) -> Iterator[Markup]:
    if command := outcome.facts.command:
        yield tag("pre", tag("code", command))
    facts = [f"{name} {version}" for name, version in outcome.facts.setup.get("versions", {}).items()]
    facts += [f"MLflow run {run}"] if (run := outcome.facts.mlflow_run) else []
    if facts:
        yield tag("p", ", ".join(facts), class_="note")


def _all_findings(findings: Sequence[Finding]) -> Iterator[Markup]:
    for stage in dict.fromkeys(each.stage for each in findings):
        own = [_line(each) for each in findings if each.stage == stage]
        yield tag("details", tag("summary", f"{stage}, {len(own)} checks"), _table((), own))


def _line(finding: Finding) -> list[Markup]:
    message = finding.message + " (not required)" * (not finding.required)
    return _cells(finding.status, finding.subject, finding.stage, finding.check, message)


def _cells(status: str, *texts: str) -> list[Markup]:
    return [tag("td", status, class_=status), *(tag("td", text) for text in texts)]


def _table(columns: Sequence[str], rows: Iterable[Sequence[Markup]]) -> Markup:
    head = tag("tr", *(tag("th", column) for column in columns)) if columns else ""
    return tag("div", tag("table", head, *(tag("tr", *row) for row in rows)), class_="scroll")


def _section(title: str, parts: Iterable[Markup], otherwise: str) -> Markup:
    return tag("section", tag("h2", title), join(parts) or tag("p", otherwise, class_="note"))
