"""Taking the credentials out of addresses, in text, settings and logs."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8gate.validation.atomic_files import draft_of

USER_INFORMATION = re.compile(r"(://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/]*)@")
"""Database addresses allow a slash in a password. A number before the slash is taken for a port."""
SECRET_PARAMETER = re.compile(
    r"(?i)([?&;][\w-]{0,40}(?:password|passwd|pwd|token|secret|key|signature|credential|sig)=)[^\s&;]+"
)
OWNER_ONLY = 0o600


def redact(text: str) -> str:
    """Text with the credentials taken out of any address in it."""
    return SECRET_PARAMETER.sub(r"\1***", USER_INFORMATION.sub(r"\1***@", text))


def redacted(value: Any) -> Any:
    """Settings or a report, with no credential in any of their strings."""
    if isinstance(value, Mapping):
        return {redacted(key): redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return redact(value) if type(value) is str else value


@contextlib.contextmanager
def scrubbed(log: Path) -> Iterator[Path]:
    """A new log for its owner alone. Libraries and users' code print what they like, so it is redacted on leaving."""
    log.touch(mode=OWNER_ONLY)
    try:
        yield log
    finally:
        with (
            contextlib.suppress(OSError),
            log.open(encoding="utf-8", errors="replace") as lines,
            draft_of(log, OWNER_ONLY) as clean,
        ):
            clean.writelines(map(redact, lines))
