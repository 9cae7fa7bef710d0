"""A summary for a pull request, in GitHub's and GitLab's Markdown."""

import re
from collections.abc import Iterable, Iterator

from fp8gate.validation.findings import Status
from fp8gate.validation.report.markup import printable
from fp8gate.validation.report.outcome import COLUMNS, EMULATED, Outcome
from fp8gate.validation.rules import serving
from fp8gate.validation.wording import markdown_table

MOST_CHANGES = 5
MOST_ITEMS = 20
MOST_CHARACTERS = 600
"""Of one item. Together they keep the summary within a GitHub comment's 65,536."""


def render_markdown(outcome: Outcome) -> str:
    report = outcome.report
    about = [f"profile {outcome.facts.profile}" if outcome.facts.profile else "", outcome.source, outcome.scope]
    heading = f"## fp8gate: {report.verdict.upper()}" + " (no evidence)" * outcome.facts.no_evidence
    blocks = [heading, _code(outcome.reason), *_change(outcome), _code("; ".join(filter(None, about)))]
    if subject := outcome.facts.commit_subject:
        blocks.append(f"Commit subject: {_code(subject)}")
    if outcome.recipes:
        rows = [[_cell(cell.text) for cell in outcome.row(recipe)] for recipe in outcome.recipes]
        blocks.append(markdown_table([COLUMNS, *rows]))
    if served := [[_cell(text) for text in row] for row in serving.table(report.findings)]:
        blocks.append(markdown_table(served))
    if outcome.recipes and outcome.facts.emulated:
        blocks.append("\\" + EMULATED)
    if outcome.timed:
        blocks.append(_cell(outcome.timed))
    news = [f"**ERROR** {_code(error)}" for error in report.errors]
    news += [f"**{each.status.upper()}** {_code(f'{each.subject}: {each.message}')}" for each in outcome.news]
    blocks += _section("Findings", news) + _section("Not tested", map(_code, outcome.untested()))
    if command := outcome.facts.command:
        fence = _fence(command, least=3)
        blocks += ["### Reproduce", f"{fence}sh\n{printable(command)}\n{fence}"]
    return "\n\n".join(blocks) + "\n"


def _change(outcome: Outcome) -> Iterator[str]:
    """Did this commit make it worse, and which layer is to blame?"""
    if worse := [each for each in outcome.changes if each.status is not Status.PASS]:
        yield from (f"**Change:** {_code(f'{each.subject}: {each.message}')}" for each in worse[:MOST_CHANGES])
    elif outcome.changes:
        recipes = ", ".join(each.subject for each in outcome.changes)
        commits = ", ".join(dict.fromkeys(each.details["commit"][:10] for each in outcome.changes))
        yield f"**Change:** no rise in the gap or in a layer's error was seen in {_code(recipes)} since {commits}."
    if culprit := outcome.culprit():
        where = " ".join(filter(None, (culprit.details["layer"], culprit.details.get("part"))))
        yield f"**Culprit:** {_code(where)} in {_code(culprit.subject)}"


def _section(title: str, items: Iterable[str]) -> list[str]:
    lines = [f"- {item}" for item in items]
    if len(lines) > MOST_ITEMS:
        lines[MOST_ITEMS:] = [f"- and {len(lines) - MOST_ITEMS} more in the HTML report"]
    return [f"### {title}", "\n".join(lines)] if lines else []


def _code(text: str) -> str:
    """Only in a code span is text safe from links, @mentions and issue references as well as from markup."""
    text = " ".join(printable(text).split())
    text = text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"
    fence = _fence(text, least=1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _cell(text: str) -> str:
    return re.sub(r"[\\`*_<>|&~$!()@#]", r"\\\g<0>", " ".join(printable(text).split()))
