"""The `sudoku` task: name the digits that one empty cell of a sudoku can still take.

Each empty cell is an example of its own. Its target is the set of its candidate digits, which `rules.py` defines.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from statistics import fmean
from typing import Any, NamedTuple

from oneloop.data.task import Split, Task
from oneloop.records import Example, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.tasks.sudoku import rules
from oneloop.tasks.sudoku.config import SudokuConfig
from oneloop.tasks.sudoku.puzzles import Puzzles, load_puzzles
from oneloop.tasks.sudoku.text import build_prompt, format_answer, parse_answer


class _EmptyCell(NamedTuple):
    """One empty cell of a puzzle, with the candidate digits that the model should name."""

    grid: str
    cell: int  # the row-major index in `grid`
    target: tuple[int, ...]


class SudokuTask(Task):
    """Asks for the candidate digits of one empty cell, and rewards the answer as a set."""

    Config = SudokuConfig
    config: SudokuConfig
    headline = "exact_match"
    uniform_prompts = True
    reward_names = ("set", "accuracy")

    def __init__(self, config: SudokuConfig, seed: int) -> None:
        """Read or generate the puzzles, and select the empty cells to ask about, with the digits that each can take.

        This warns if the reward would rank a malformed answer above an empty list on some training cells.
        """
        super().__init__(config, seed)
        self.puzzles = load_puzzles(config)
        self._cells = {split: self._select_cells(split) for split in self.puzzles}
        self._warn_if_malformed_beats_empty()

    def examples(self, split: Split) -> Sequence[Example]:
        """Return a lazy sequence with an example for each selected empty cell, which asks what digits it can take."""
        return _LazyExamples(self.config, self.puzzles[split], self._cells[split])

    def contents_by_key(self) -> dict[str, Puzzles]:
        """Return each split's puzzles under its config key, so that a resume can check that they are unchanged."""
        return {f"{split}_file": puzzles for split, puzzles in self.puzzles.items()}

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        """Score each sample by comparing the set of digits that it names with those that its cell can still take."""
        return [self._score_answer(sample.answer, sample.example.info) for sample in samples]

    def summarize(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return `solve_rate`, the share of sudokus in which every sampled cell got exactly its set of possible digits.

        With several samples per cell, the n-th samples of a puzzle's cells count as one try at that puzzle. Two
        baselines are returned too: the solve rate and the exact match of a policy that always names one right digit.
        """
        is_exact_by_try = defaultdict(list)
        has_one_candidate_by_grid = defaultdict(list)
        samples_seen = Counter[tuple[Any, ...]]()
        for sample in samples:
            info = sample.example.info
            grid = info["grid"]
            cell_key = (grid, *info["cell"])
            samples_seen[cell_key] += 1
            predicted = parse_answer(sample.answer, self.config.size)
            is_exact_by_try[grid, samples_seen[cell_key]].append(predicted == set(info["target"]))
            has_one_candidate_by_grid[grid].append(len(info["target"]) == 1)
        return {
            "solve_rate": fmean(map(all, is_exact_by_try.values())),
            "one_digit_solve_rate": fmean(map(all, has_one_candidate_by_grid.values())),
            "one_digit_exact_match": fmean(len(sample.example.info["target"]) == 1 for sample in samples),
        }

    def _warn_if_malformed_beats_empty(self) -> None:
        """Tell the user if the reward weights prefer malformed text to an empty list on some training cells."""
        target_sizes = [len(cell.target) for cell in self._cells["train"]]
        threshold = self.config.malformed_beats_empty(max(target_sizes, default=0))
        if threshold is None:
            return
        share = fmean(size >= threshold for size in target_sizes)
        level = "warning" if share > 0.01 else "note"
        ranks.print0_once(
            f"{level}: with these weights, malformed text outscores an empty list "
            f"on targets of {threshold} or more digits, which are {share:.2%} of the training cells. "
            "Raise task.penalty_malformed to prevent that."
        )

    def _score_answer(self, text: str, info: dict[str, Any]) -> Score:
        """Return the reward and metrics for the digits that an answer names, against the correct set `info["target"]`.

        Besides the set metrics, `compact_rate` says whether the text is sorted JSON without spaces, and `solution_rate`
        whether it names the cell's digit in the solved grid.
        """
        predicted = parse_answer(text, self.config.size)
        target = set(info["target"])
        reward = self.config.reward(predicted, target, punish_singleton=self.config.stage == 1)
        metrics = set_metrics(predicted, target)
        metrics["compact_rate"] = float(predicted is not None and text.strip() == format_answer(sorted(predicted)))
        metrics["solution_rate"] = float(predicted is not None and info["solution_digit"] in predicted)
        return Score(reward, {"set": reward, "accuracy": metrics["exact_match"]}, metrics)

    def _select_cells(self, split: Split) -> list[_EmptyCell]:
        """Return the split's empty cells whose number of possible digits is within the configured bounds.

        Each comes with its grid and those digits. A training cell with several is repeated `oversample` times. If the
        bounds leave no cell, this raises.
        """
        config = self.config
        if split == "eval":
            min_size = config.eval_min_target_size
            max_size = config.eval_max_target_size or config.size
            oversample = 1
        else:
            min_size = config.min_target_size
            max_size = config.max_target_size or config.size
            oversample = config.oversample
        cells = []
        for grid, solution in self.puzzles[split].items():
            for cell, target in _cached_targets(grid, config.stage, solution).items():
                if min_size <= len(target) <= max_size:
                    copies = oversample if len(target) > 1 else 1
                    cells += [_EmptyCell(grid, cell, target)] * copies
        if self.puzzles[split] and not cells:
            raise UserError(f"task: the target-size bounds leave no {split} cell. Widen them, or raise task.empties.")
        return cells


class _LazyExamples(Sequence[Example]):
    """A sequence that builds each example when it is asked for. The 9×9 recipe has 200,000 of them per phase."""

    def __init__(self, config: SudokuConfig, puzzles: Puzzles, cells: list[_EmptyCell]):
        self.config = config
        self.puzzles = puzzles
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> Any:
        """Build the example for one empty sudoku cell: its prompt, its correct answer and its `info`.

        A slice gives another lazy sequence.
        """
        if isinstance(index, slice):
            return _LazyExamples(self.config, self.puzzles, self.cells[index])
        grid, cell, target = self.cells[index]
        row, column = divmod(cell, self.config.size)
        info = {
            "grid": grid,
            "cell": [row, column],
            "stage": self.config.stage,
            "target": list(target),
            "solution_digit": int(self.puzzles[grid][cell]),
        }
        return Example(build_prompt(self.config, grid, cell), format_answer(target), info, f"puzzle {grid}")


def set_metrics(predicted: Set[object] | None, target: Set[object]) -> dict[str, float]:
    """Return a predicted set's exact match, precision, recall, size, and numbers of right and wrong values.

    For a malformed answer (None) all are 0. Exact match is also given under a key that names the target's size, and
    `parse_rate` is 1 for a well-formed answer.
    """
    answer = predicted or set()
    hits = len(answer & target)
    parsed = predicted is not None
    exact = float(predicted == target)
    return {
        "exact_match": exact,
        f"exact_match_size_{len(target)}": exact,
        "precision": hits / len(answer) if answer else 0.0,
        "recall": hits / len(target) if target else float(parsed),
        "avg_set_size": len(answer),
        "parse_rate": float(parsed),
        "right_values": hits,
        "wrong_values": len(answer) - hits,
    }


_cached_targets = functools.cache(rules.candidate_sets)
