"""A flow's report as one HTML page, as JUnit XML and as Markdown."""

from fp8gate.validation.report.junit import render_junit
from fp8gate.validation.report.markdown import render_markdown
from fp8gate.validation.report.outcome import GemmErrors, Outcome, PastFlow
from fp8gate.validation.report.page import render_html

__all__ = ["GemmErrors", "Outcome", "PastFlow", "render_html", "render_junit", "render_markdown"]
