"""Where setup.py puts the native libraries."""

import os
from pathlib import Path


def library_path(name: str) -> str:
    return str(Path(__file__).parent / f"{name}.{'dll' if os.name == 'nt' else 'so'}")
