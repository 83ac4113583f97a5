"""With ``--verify``, the whole run is checked against eager execution, and summed up at its end."""

import os
from collections.abc import Sequence

from graphcap._report.guarded import count
from graphcap._report.stats import Stats
from graphcap.errors import VerificationError


def start() -> list[str]:
    """Return the list that each difference will be added to, even one that the program catches or a thread dies of."""
    os.environ["GRAPHCAP_VERIFY"] = "1"  # unlike graphcap.verify(), it holds in every thread
    differences: list[str] = []

    def note(error: VerificationError, *args: object) -> None:
        RuntimeError.__init__(error, *args)
        differences.append(str(error))

    VerificationError.__init__ = note  # type: ignore[method-assign,assignment]
    return differences


def verdict(stages: Sequence[Stats], differences: Sequence[str]) -> str:
    if differences:
        return f"Verification FAILED in {count(len(differences), 'call')}. The first: {differences[0]}"
    lines = []
    for row in stages:
        if row.replays:
            lines.append(f"Verified {row.stage}: {count(row.replays, 'replayed call')} matched eager execution.")
        if row.follows:
            lines.append(f"Spot-checked {row.stage}: no difference in {count(row.follows, 'followed call')}.")
        if not row.replays and not row.follows:
            lines.append(f"Not verified {row.stage}: no call was replayed or followed.")
    return "\n".join(lines) or "Nothing was verified, as there are no stages. Name one with --capture."
