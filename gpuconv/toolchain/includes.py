"""Cache keys that change whenever a header does."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path


def source_digest(source: str, directories: Sequence[Path]) -> str:
    """A hash of `source` and of every header that it includes, at any depth, from `directories`."""
    digest = hashlib.sha256()
    seen: set[Path] = set()

    def visit(text: str, beside: Sequence[Path]) -> None:
        digest.update(text.encode())
        for name in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', text, re.M):
            header = next((folder / name for folder in (*beside, *directories) if (folder / name).is_file()), None)
            if header is not None and header.resolve() not in seen:
                seen.add(header.resolve())
                visit(header.read_text(errors="replace"), (header.parent,))

    visit(source, ())
    return digest.hexdigest()
