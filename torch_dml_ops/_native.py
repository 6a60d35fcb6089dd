"""Where setup.py puts the native libraries, and how their structs are declared."""

import ctypes
import os
from pathlib import Path
from typing import Any


def library_path(name: str) -> str:
    return str(Path(__file__).parent / f"{name}.{'dll' if os.name == 'nt' else 'so'}")


def structure(name: str, /, **fields: Any) -> Any:
    """The C struct of this name, which test_declarations.py holds it against. A misspelt field raises."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})
