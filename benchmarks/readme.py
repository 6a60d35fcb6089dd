"""Puts a measured table into the README."""

import re
from pathlib import Path

README = Path(__file__).resolve().parent.parent / "README.md"


def write_table(command: str, text: str) -> None:
    """Replaces what stands between the comment that names this command and the next comment."""
    opening = f"<!-- Written by {command} -->"
    pattern = re.escape(opening) + r".*?(?=<!-- End -->)"
    page, found = re.subn(pattern, lambda _: f"{opening}\n{text}\n", README.read_text("utf-8"), flags=re.DOTALL)
    if found != 1:
        raise SystemExit(f"README.md should have one {opening}")
    README.write_text(page, encoding="utf-8")
