"""Whether each split suite agrees with the whole one: python -m benchmarks.suites HumanEval.jsonl.gz

The whole suites run in this process, outside the sandbox, so give it only a file that you trust.
"""

import sys

from oneloop.data.files.sources import read_rows
from tests.support.suites import disagreements

if __name__ == "__main__":
    rows = [row for _, row in read_rows(sys.argv[1])]
    passed, failed, different = disagreements(rows)
    print(f"{len(rows)} problems: {passed} programs pass both ways, {failed} fail both ways, {len(different)} differ")
    sys.exit("\n".join(map(str, different)) or 0)
