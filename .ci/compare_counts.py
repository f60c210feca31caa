"""Compares iai-callgrind's JSON lines with the committed counts.

iai-callgrind itself succeeds when a baseline is missing and when nothing ran.
"""

import argparse
import json
import sys
from pathlib import Path

COMMITTED = Path(__file__).parent.parent / "benches/instructions.json"
ALLOWED_GROWTH = 0.02


def read_counts(path: Path) -> dict[str, int]:
    counts = {}
    for line in path.read_text().splitlines():
        record = json.loads(line)
        metrics = record["profiles"][0]["summaries"]["total"]["summary"]["Callgrind"]["Ir"]["metrics"]
        # After an earlier run, the new count comes paired with that run's.
        counts[record["id"]] = (metrics["Both"][0] if "Both" in metrics else metrics["Left"])["Int"]
    return counts


def compare(counts: dict[str, int], committed: dict[str, int]) -> int:
    """Prints a line per benchmark, and returns how many failed."""
    failed = 0
    for name in sorted(counts.keys() | committed.keys()):
        if name in counts and name in committed:
            growth = counts[name] / committed[name] - 1
            passed, detail = growth <= ALLOWED_GROWTH, f"{counts[name]:>10} {growth:+.2%}"
        else:
            passed, detail = False, "has no committed count" if name in counts else "did not run"
        print(f"{'ok  ' if passed else 'FAIL'} {name:18} {detail}")
        failed += not passed
    return failed


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("compiler")
    parser.add_argument("--refresh", action="store_true")
    args = parser.parse_args()

    counts = read_counts(args.results)
    if not counts or not all(counts.values()):
        return "nothing ran, or a benchmark counted no instructions"
    if args.refresh:
        COMMITTED.write_text(json.dumps({"compiler": args.compiler, "counts": counts}, indent=2) + "\n")
    committed = json.loads(COMMITTED.read_text())
    if committed["compiler"] != args.compiler:
        return f"the committed counts are from {committed['compiler']}, not {args.compiler}"
    if compare(counts, committed["counts"]):
        return "if the change is meant, run .ci/instructions --refresh and commit the counts"
    return None


if __name__ == "__main__":
    sys.exit(main())
