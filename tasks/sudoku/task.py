"""Name the digits that one empty cell of a sudoku can still take. Each cell is an example of its own."""

import functools
import json
import random
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from oneloop.data.files.text_lines import read_lines
from oneloop.data.rewards.set_reward import SetReward
from oneloop.data.task import Split, Task
from oneloop.records import Example, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.paths import InputFile
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.sudoku import rules

Puzzles = dict[str, str]  # grid to solution

STAGE_RULES = (
    "A digit is a stage 1 candidate if it is absent from the cell's row, column and box.",
    "It is a stage 2 candidate if, once it is placed, every other empty cell still has a stage 1 candidate.",
    "It is a stage 3 candidate if, once it is placed, every other empty cell still has a stage 2 candidate.",
)


class SudokuConfig(TaskConfig, SetReward):
    size: Literal[4, 9] = 9
    """Side of the grid."""
    empties: PositiveInt | None = None
    """Empty cells of a drawn puzzle. Unset: 11 on 4×4, 20 on 9×9."""
    stage: Annotated[int, Field(ge=1, le=3)] = 1
    """How far a candidate must survive looking ahead."""
    prompt_style: Literal["full", "compact"] = "full"
    """`compact` is the stage, the grid with the cell marked, and two letters for its place. For tiny models."""
    train_puzzles: Annotated[int, Field(gt=0, le=10**7)] = 10_000
    """Puzzles to draw for training."""
    eval_puzzles: Annotated[int, Field(ge=0, le=10**7)] = 100
    """Puzzles to draw for evaluation."""
    train_file: InputFile | None = None
    """Puzzles in place of drawn ones: one per line, row-major, with 0 or . for an empty cell."""
    eval_file: InputFile | None = None
    """The same, for evaluation."""
    puzzle_seed: int = 0
    """Draws the puzzles. It is apart from `seed`, so that runs share their evaluation set."""
    oversample: Annotated[int, Field(gt=0, le=1000)] = 1
    """Times that a training cell with several candidates appears in an epoch."""
    min_target_size: NonNegativeInt = 0
    """Train only on cells with at least so many candidates."""
    max_target_size: NonNegativeInt = 0
    """Train only on cells with at most so many candidates. 0: no bound."""
    eval_min_target_size: NonNegativeInt = 0
    """The lower bound for evaluation."""
    eval_max_target_size: NonNegativeInt = 0
    """The upper bound for evaluation."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.empties and self.empties >= self.size**2:
            raise ValueError(f"empties must be below {self.size**2} on this grid")
        return self

    def malformed_beats_empty(self, largest_target: int) -> int | None:
        """The smallest target size at which garbage outscores an honest empty answer."""
        sizes = range(1, largest_target + 1)
        return next((n for n in sizes if self.reward(set(), set(range(n))) < -self.penalty_malformed), None)


class SudokuTask(Task):
    Config = SudokuConfig
    config: SudokuConfig
    headline = "exact_match"
    uniform_prompts = True
    reward_names = ("set", "accuracy")

    def __init__(self, config: SudokuConfig, seed: int) -> None:
        super().__init__(config, seed)
        self.puzzles = _load_puzzles(config)
        self._cells = {split: self._select_cells(split) for split in self.puzzles}
        largest = max((len(target) for _, _, target in self._cells["train"]), default=0)
        if size := config.malformed_beats_empty(largest):
            share = fmean(len(target) >= size for _, _, target in self._cells["train"])
            ranks.print0_once(
                f"{'warning' if share > 0.01 else 'note'}: with these weights, malformed text outscores an empty list "
                f"on targets of {size} or more digits, which are {share:.2%} of the training cells. "
                "Raise task.penalty_malformed to prevent that."
            )

    def examples(self, split: Split) -> Sequence[Example]:
        return _Cells(self.config, self.puzzles[split], self._cells[split])

    def contents_by_key(self) -> dict[str, Puzzles]:
        return {f"{split}_file": puzzles for split, puzzles in self.puzzles.items()}

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [self._score(sample.answer, sample.example.info) for sample in samples]

    def summarize(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Solve rates, beside what a policy would get that always names one right digit."""
        exact, single, tries = defaultdict(list), defaultdict(list), Counter[tuple[Any, ...]]()
        for sample in samples:
            info = sample.example.info
            tries[cell := (info["grid"], *info["cell"])] += 1  # a try at a puzzle is the n-th sample of each cell
            predicted = parse_answer(sample.answer, self.config.size)
            exact[info["grid"], tries[cell]].append(predicted == set(info["target"]))
            single[info["grid"]].append(len(info["target"]) == 1)
        return {
            "solve_rate": fmean(map(all, exact.values())),
            "one_digit_solve_rate": fmean(map(all, single.values())),
            "one_digit_exact_match": fmean(len(sample.example.info["target"]) == 1 for sample in samples),
        }

    def _score(self, text: str, info: dict[str, Any]) -> Score:
        predicted, target = parse_answer(text, self.config.size), set(info["target"])
        reward = self.config.reward(predicted, target, punish_singleton=self.config.stage == 1)
        metrics = set_metrics(predicted, target)
        metrics["compact_rate"] = float(predicted is not None and text.strip() == format_answer(sorted(predicted)))
        metrics["solution_rate"] = float(info["solution_digit"] in (predicted or ()))
        return Score(reward, {"set": reward, "accuracy": metrics["exact_match"]}, metrics)

    def _select_cells(self, split: Split) -> list[tuple[str, int, tuple[int, ...]]]:
        config = self.config
        low, high, copies = config.min_target_size, config.max_target_size, config.oversample
        if split == "eval":
            low, high, copies = config.eval_min_target_size, config.eval_max_target_size, 1
        cells = [
            (grid, cell, target)
            for grid, solution in self.puzzles[split].items()
            for cell, target in _targets(grid, config.stage, solution).items()
            if low <= len(target) <= (high or config.size)
            for _ in range(copies if len(target) > 1 else 1)
        ]
        if self.puzzles[split] and not cells:
            raise UserError(f"task: the target-size bounds leave no {split} cell. Widen them, or raise task.empties.")
        return cells


class _Cells(Sequence[Example]):
    """Builds each example when it is asked for: the 9×9 recipe has 200,000 per phase."""

    def __init__(self, config: SudokuConfig, puzzles: Puzzles, cells: list[tuple[str, int, tuple[int, ...]]]):
        self.config, self.puzzles, self.cells = config, puzzles, cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Cells(self.config, self.puzzles, self.cells[index])
        grid, cell, target = self.cells[index]
        row, column = divmod(cell, self.config.size)
        info = {"grid": grid, "cell": [row, column], "stage": self.config.stage, "target": list(target)}
        info["solution_digit"] = int(self.puzzles[grid][cell])
        return Example(_prompt(self.config, grid, cell), format_answer(target), info, f"puzzle {grid}")


def set_metrics(predicted: Set[object] | None, target: Set[object]) -> dict[str, float]:
    """A malformed answer (None) scores 0 throughout."""
    answer = predicted or set()
    hits, parsed, exact = len(answer & target), predicted is not None, float(predicted == target)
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


def format_answer(digits: Sequence[int]) -> str:
    return json.dumps({"values": list(digits)}, separators=(",", ":"))


def parse_answer(text: str, size: int) -> set[int] | None:
    """The digits of `{"values": [...]}`, or None for anything else. `"3"` and `3.0` are 3; `3.9` is malformed."""
    try:
        match json.loads(text.strip(), object_pairs_hook=tuple):
            case tuple([("values", list(values))]):
                pass
            case _:
                return None
    except (ValueError, RecursionError):
        return None
    digits = {
        digit
        for digit in range(1, size + 1)
        for value in values
        if not isinstance(value, bool) and value in (digit, str(digit))
    }
    return digits if len(digits) == len(values) else None


def _prompt(config: SudokuConfig, grid: str, cell: int) -> str:
    size = config.size
    marked = f"{grid[:cell]}?{grid[cell + 1 :]}".replace("0", ".")
    if config.prompt_style == "compact":
        return f"{config.stage}:{marked}{'abcdefghi'[cell // size]}{'ABCDEFGHI'[cell % size]}"
    board = "\n".join(" ".join(marked[start : start + size]) for start in range(0, len(grid), size))
    return (
        f"Here is a {size}x{size} sudoku. Dots are empty cells, and so is the question mark.\n"
        f"{' '.join(STAGE_RULES[: config.stage])}\n"
        'Reply with JSON alone, in the form {"values":[2,4]}, with as many digits as qualify.\n\n'
        f"{board}\n\n"
        f"List every stage {config.stage} candidate of the question mark, in row {cell // size + 1}, "
        f"column {cell % size + 1}."
    )


def _load_puzzles(config: SudokuConfig) -> dict[Split, Puzzles]:
    """Both splits, with no grid in both."""
    size, empties = config.size, config.empties or (11 if config.size == 4 else 20)
    train = _read(config.train_file, size) if config.train_file else {}
    if config.eval_file:
        held_out = _read(config.eval_file, size)
    else:
        held_out = _draw(size, empties, config.eval_puzzles, (config.puzzle_seed, "eval"), frozenset(train))
    if shared := train.keys() & held_out.keys():
        raise UserError(f"task.train_file and task.eval_file share {len(shared)} puzzles, such as {min(shared)}.")
    train = train or _draw(size, empties, config.train_puzzles, (config.puzzle_seed, "train"), frozenset(held_out))
    return {"train": train, "eval": held_out}


@functools.cache  # phases share their puzzles
def _draw(size: int, empties: int, count: int, seed: tuple[int, str], taken: frozenset[str]) -> Puzzles:
    rng, puzzles, misses = random.Random(derive_seed(*seed)), Puzzles(), 0
    while len(puzzles) < count:
        grid, solution = rules.random_puzzle(size, empties, rng)
        misses = misses + 1 if grid in puzzles or grid in taken else 0
        if misses == 0:
            puzzles[grid] = solution
        elif misses > 1000:
            raise UserError(
                f"task.{seed[1]}_puzzles: found only {len(puzzles)} different {size}x{size} puzzles with "
                f"{empties} empties, not {count}."
            )
    return puzzles


def _read(file: str, size: int) -> Puzzles:
    puzzles = Puzzles()
    for number, line in enumerate(read_lines(file), 1):
        grid = "".join(line.split()).replace("/", "").replace(".", "0")
        if not grid or grid.startswith("#"):
            continue
        if len(grid) != size**2 or set(grid) - set("0123456789"[: size + 1]):
            raise UserError(f"{file}, line {number}: task.size={size} needs {size**2} digits from 0 to {size}.")
        solution = rules.solve(grid, random.Random(0))
        if solution is None or solution == grid:
            raise UserError(f"{file}, line {number}: this puzzle has no {'empty cell' if solution else 'solution'}.")
        puzzles[grid] = solution
    if not puzzles:
        raise UserError(f"{file} holds no puzzle.")
    return puzzles


_targets = functools.cache(rules.targets)
