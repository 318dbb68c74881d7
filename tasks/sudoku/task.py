"""The `sudoku` task: name the digits that one empty cell of a sudoku can still take.

Each empty cell is an example of its own. Its target is the set of its candidate digits, which `rules.py` defines.
"""

import functools
import json
import random
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, Self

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

Puzzles = dict[str, str]  # Each puzzle's grid maps to its solution.

STAGE_RULES = (
    "A digit is a stage 1 candidate if it is absent from the cell's row, column and box.",
    "It is a stage 2 candidate if, once it is placed, every other empty cell still has a stage 1 candidate.",
    "It is a stage 3 candidate if, once it is placed, every other empty cell still has a stage 2 candidate.",
)


class _EmptyCell(NamedTuple):
    """One empty cell of a puzzle, with the candidate digits that the model should name."""

    grid: str
    cell: int  # the row-major index in `grid`
    target: tuple[int, ...]


class SudokuConfig(TaskConfig, SetReward):
    """The keys of the `task` section for `sudoku`."""

    size: Literal[4, 9] = 9
    """The number of cells along one side of the grid."""
    empties: PositiveInt | None = None
    """The number of empty cells in a generated puzzle. If unset, it is 11 on 4×4 and 20 on 9×9."""
    stage: Annotated[int, Field(ge=1, le=3)] = 1
    """How far to look ahead. At stage 1, a digit is a candidate if the cell's row, column and box lack it. At a later
    stage, placing the digit must also leave every other empty cell a candidate of the stage before."""
    prompt_style: Literal["full", "compact"] = "full"
    """`full` explains the task in words. `compact`, for tiny models, gives only the stage, the grid with the cell
    marked, and two letters for the cell's row and column."""
    train_puzzles: Annotated[int, Field(gt=0, le=10**7)] = 10_000
    """The number of puzzles to generate for training."""
    eval_puzzles: Annotated[int, Field(ge=0, le=10**7)] = 100
    """The number of puzzles to generate for evaluation."""
    train_file: InputFile | None = None
    """A file of training puzzles to use in place of generated ones. Each line is one puzzle in row-major order, with
    0 or . for an empty cell."""
    eval_file: InputFile | None = None
    """A file of evaluation puzzles, in the format of `train_file`."""
    puzzle_seed: int = 0
    """The seed that generates the puzzles. It is separate from `seed`, so that runs share their evaluation set."""
    oversample: Annotated[int, Field(gt=0, le=1000)] = 1
    """How many times a training cell with several candidates appears in an epoch."""
    min_target_size: NonNegativeInt = 0
    """Train only on cells with at least this many candidates."""
    max_target_size: NonNegativeInt = 0
    """Train only on cells with at most this many candidates. 0 means no limit."""
    eval_min_target_size: NonNegativeInt = 0
    """Evaluate only on cells with at least this many candidates."""
    eval_max_target_size: NonNegativeInt = 0
    """Evaluate only on cells with at most this many candidates. 0 means no limit."""

    @model_validator(mode="after")
    def _check_empties_fit_grid(self) -> Self:
        """Raise unless `empties`, the number of empty cells in a puzzle, is below the number of cells in the grid."""
        if self.empties and self.empties >= self.size**2:
            raise ValueError(f"empties must be below {self.size**2} on this grid")
        return self

    def malformed_beats_empty(self, largest_target: int) -> int | None:
        """Return the smallest size of the correct set of digits at which a malformed answer outscores an empty list.

        An empty list is penalized for each digit that it misses. Sizes from 1 to `largest_target` are tried, and None
        means that none has this flaw.
        """
        for target_size in range(1, largest_target + 1):
            if self.reward(set(), set(range(target_size))) < -self.penalty_malformed:
                return target_size
        return None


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
        self.puzzles = _load_puzzles(config)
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
        return Example(_build_prompt(self.config, grid, cell), format_answer(target), info, f"puzzle {grid}")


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


def format_answer(digits: Sequence[int]) -> str:
    """Return the digits as the JSON that the model should write, such as `{"values":[2,4]}`."""
    return json.dumps({"values": list(digits)}, separators=(",", ":"))


def parse_answer(text: str, size: int) -> set[int] | None:
    """Return the digits of an answer of the form `{"values": [...]}`, or None if the answer is malformed.

    `"3"` and `3.0` both count as 3. Any text around the JSON, any other key, a repeated digit, or a value that is not a
    digit from 1 to `size` makes the answer malformed.
    """
    try:
        # With this hook an object becomes a tuple of pairs, so a repeated key does not match either.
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


def _build_prompt(config: SudokuConfig, grid: str, cell: int) -> str:
    """Return the prompt that shows a sudoku with `cell` marked "?", and asks which digits that cell can still take.

    With `prompt_style: compact`, it has only the look-ahead depth, the grid and two letters for the cell's position.
    """
    size = config.size
    row, column = divmod(cell, size)
    marked = f"{grid[:cell]}?{grid[cell + 1 :]}".replace("0", ".")
    if config.prompt_style == "compact":
        return f"{config.stage}:{marked}{'abcdefghi'[row]}{'ABCDEFGHI'[column]}"
    board = "\n".join(" ".join(marked[start : start + size]) for start in range(0, len(grid), size))
    return (
        f"Here is a {size}x{size} sudoku. Dots are empty cells, and so is the question mark.\n"
        f"{' '.join(STAGE_RULES[: config.stage])}\n"
        'Reply with JSON alone, in the form {"values":[2,4]}, with as many digits as qualify.\n\n'
        f"{board}\n\n"
        f"List every stage {config.stage} candidate of the question mark, in row {row + 1}, column {column + 1}."
    )


def _load_puzzles(config: SudokuConfig) -> dict[Split, Puzzles]:
    """Read or generate the training and evaluation sudokus, and return each split's map from puzzle to solution.

    No puzzle is in both splits. If the two files share one, this raises.
    """
    size = config.size
    default_empties = 11 if size == 4 else 20
    empties = config.empties or default_empties
    train = _read_puzzles(config.train_file, size) if config.train_file else {}
    if config.eval_file:
        held_out = _read_puzzles(config.eval_file, size)
    else:
        held_out = _generate_puzzles(size, empties, config.eval_puzzles, config.puzzle_seed, "eval", frozenset(train))
    in_both = train.keys() & held_out.keys()
    if in_both:
        raise UserError(f"task.train_file and task.eval_file share {len(in_both)} puzzles, such as {min(in_both)}.")
    if not train:
        train = _generate_puzzles(size, empties, config.train_puzzles, config.puzzle_seed, "train", frozenset(held_out))
    return {"train": train, "eval": held_out}


@functools.cache  # The phases of a run share their puzzles.
def _generate_puzzles(
    size: int, empties: int, count: int, seed: int, split: Split, excluded: frozenset[str]
) -> Puzzles:
    """Return a cached map from `count` different random sudokus, none of them in `excluded`, to their solutions.

    Each has `empties` empty cells. `seed` and `split` together seed the generator. If too few different puzzles are
    found, this raises.
    """
    rng = random.Random(derive_seed(seed, split))
    puzzles = Puzzles()
    repeats_in_a_row = 0
    while len(puzzles) < count:
        grid, solution = rules.random_puzzle(size, empties, rng)
        if grid in puzzles or grid in excluded:
            repeats_in_a_row += 1
        else:
            repeats_in_a_row = 0
            puzzles[grid] = solution
        if repeats_in_a_row > 1000:
            raise UserError(
                f"task.{split}_puzzles: found only {len(puzzles)} different {size}x{size} puzzles with "
                f"{empties} empties, not {count}. Ask for fewer puzzles."
            )
    return puzzles


def _read_puzzles(file: str, size: int) -> Puzzles:
    """Read a file with one sudoku on each line, and return a map from each puzzle to a solution.

    Blank lines and lines that start with # are skipped. A malformed, unsolvable or already full puzzle raises, and so
    does a file without puzzles.
    """
    puzzles = Puzzles()
    valid_digits = set("0123456789"[: size + 1])
    for number, line in enumerate(read_lines(file), 1):
        grid = "".join(line.split()).replace("/", "").replace(".", "0")
        if not grid or grid.startswith("#"):
            continue
        if len(grid) != size**2 or not valid_digits.issuperset(grid):
            raise UserError(f"{file}, line {number}: task.size={size} needs {size**2} digits from 0 to {size}.")
        solution = rules.solve(grid, random.Random(0))
        if solution is None:
            raise UserError(f"{file}, line {number}: this puzzle has no solution.")
        if solution == grid:
            raise UserError(f"{file}, line {number}: this puzzle has no empty cell.")
        puzzles[grid] = solution
    if not puzzles:
        raise UserError(f"{file} holds no puzzle.")
    return puzzles


_cached_targets = functools.cache(rules.candidate_sets)
