"""Running `check` under compute-sanitizer, and reading which kernels it objected to."""

import json
import re
from pathlib import Path

from gpuconv.plan.table import VARIANTS

TOOLS = ("memcheck", "racecheck", "synccheck")
_PREFIX = "========="


def arguments(tool: str, log: Path) -> list[str]:
    """Only our kernels are watched. Every finding is printed, or a noisy kernel would hide those after it."""
    return [
        f"--tool={tool}", f"--log-file={log}", f"--kernel-name=regex=^({'|'.join(VARIANTS)})$", "--error-exitcode=3",
        "--print-limit=0", "--show-backtrace=device", "--report-api-errors=no", "--launch-timeout=0",
    ]  # fmt: skip


def checked(results: Path) -> dict[str, str]:
    """Each variant's status in a file of `check --json`. A run that was cut short has none."""
    statuses: dict[str, str] = json.loads(results.read_text()).get("variants", {}) if results.exists() else {}
    return statuses


def statuses(results: Path, log: Path) -> dict[str, str]:
    """A variant passes if it gave right results under the tool, and no finding names it or names no variant at all."""
    text = log.read_text(errors="replace") if log.exists() else ""
    findings = [part for part in re.split(rf"^{_PREFIX} *$", text, flags=re.M) if re.search(r" at .*\+0x", part)]
    named = [VARIANTS.keys() & set(re.findall(r"\w+", finding)) for finding in findings]
    totals = [int(total) for total in re.findall(r"SUMMARY: (\d+)", text)]
    trusted = totals and all(named) and (named or not any(totals))
    verdicts = {
        name: "unknown" if status == "passed" and not trusted else status for name, status in checked(results).items()
    }
    return verdicts | {name: "failed" for names in named for name in names}
