"""Run torchmetrics' own unit tests as they are, and with every metric wrapped, and list the outcomes that differ.

Usage: python scripts/upstream_tests.py CHECKOUT [--audit always] [--only PATH ...]

CHECKOUT is a clone of torchmetrics at the installed version's tag. What its tests import must be installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CLASSIFICATION = "accuracy auroc average_precision cohen_kappa confusion_matrix hinge jaccard stat_scores"
SUITES = ["bases", "wrappers", "regression", *(f"classification/test_{name}.py" for name in CLASSIFICATION.split())]


def outcomes(tests: Path, suites: list[str], launcher: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "--tb=short", "-o", "addopts=", "--continue-on-collection-errors", f"--junitxml={report}"]
        command = [sys.executable, *launcher, "-m", "pytest", *options, *(f"unittests/{suite}" for suite in suites)]
        # The variable turns on their tests with two gloo ranks.
        subprocess.run(command, cwd=tests, env={**os.environ, "USE_PYTEST_POOL": "1"}, stdout=sys.stderr)
        found = {}
        for case in ElementTree.parse(report).iter("testcase"):
            marks = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
            found[f"{case.get('classname')}::{case.get('name')}"] = marks[0] if marks else "passed"
        return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--audit", default="auto", help="with `always`, calls are watched and checked as on a device")
    parser.add_argument("--only", nargs="+", default=SUITES, metavar="PATH", help="paths below tests/unittests")
    args = parser.parse_args()
    tests = args.checkout / "tests"
    if not (tests / "unittests").is_dir():
        parser.error(f"{args.checkout} is no checkout of torchmetrics: it has no tests/unittests")
    wrapped = outcomes(tests, args.only, ["-m", "devicesafe", "run", "--audit", args.audit])
    stock = outcomes(tests, args.only, [])
    print(f"stock:   {dict(Counter(stock.values()))}\nwrapped: {dict(Counter(wrapped.values()))}")
    differing = [name for name in stock | wrapped if stock.get(name) != wrapped.get(name)]
    for name in differing:
        print(f"{name}: {stock.get(name)} as it is, {wrapped.get(name)} wrapped")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
