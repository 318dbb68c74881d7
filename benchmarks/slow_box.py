"""An environment whose tool takes from 0 to 1 s, and notes how long."""

import itertools
import json
import random
import time
from pathlib import Path
from typing import Any

NUMBERS = itertools.count()


class SlowBox:
    def reset(self, log: str, **row: Any) -> None:
        self.log, self.number, self.times = Path(log), next(NUMBERS), list[float]()

    def look(self, side: str) -> str:
        """Reads the box's label.

        Args:
            side: Which side to read.
        """
        self.times.append(random.Random(f"{self.number} {len(self.times)}").random())
        time.sleep(self.times[-1])
        return f"{side}: 1"

    def get_reward(self) -> float:
        with self.log.open("a") as file:
            file.write(json.dumps(self.times) + "\n")
        return sum(self.times)
