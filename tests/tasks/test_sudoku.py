import json
import random
from collections import Counter

import pytest

from oneloop import Sample, SetReward, UserError
from oneloop.runtime import ranks
from oneloop.tasks.sudoku import rules
from oneloop.tasks.sudoku.config import SudokuConfig
from oneloop.tasks.sudoku.task import SudokuTask
from oneloop.tasks.sudoku.text import parse_answer
from tests.support.ranks import ROOT

NO_ADDED_TERMS = {"penalty_missing": 0, "exact_match_bonus": 0, "cardinality_mismatch_penalty": 0}
WEIGHTS = [
    SetReward(reward_good=1, penalty_bad=1.75, **NO_ADDED_TERMS),
    SetReward(**NO_ADDED_TERMS),
    SetReward(),
    SetReward(penalty_missing=1, exact_match_bonus=4, cardinality_mismatch_penalty=3),
]


def task(**settings):
    return SudokuTask(
        SudokuConfig(**{"name": "sudoku", "size": 4, "train_puzzles": 40, "eval_puzzles": 20} | settings), 0
    )


def answered(example, text):
    return Sample(example, example.prompt, [0], [0], text)


def test_vectors():
    cases = json.loads((ROOT / "tests/fixtures" / "sudoku_vectors.json").read_text())["cases"]
    assert len(cases) == 63
    for case in cases:
        grid, (row, column) = case["grid"], case["cell"]
        for solution in (None, rules.solve(grid, random.Random(0))):
            found = rules.candidate_sets(grid, case["stage"], solution).get(row * case["size"] + column, ())
            assert list(found) == case["target"], case


@pytest.mark.parametrize(
    ("predicted", "target", "stage", "expected"),
    [
        ([4], [4], 3, [1, 1.25, 3.25, 5.25]),
        ([7], [4], 3, [-1.75, -1, -1.75, -2]),
        ([4, 7], [4], 3, [-0.75, 0.25, -0.75, -2.75]),
        ([7, 3], [3, 7], 3, [3, 3.75, 5.75, 7.75]),
        ([3], [3, 7], 3, [1, 1.25, -0.5, -2.75]),
        ([3], [3, 7], 1, [-0.5, -0.25, -2, -4.25]),
        ([3, 5], [3, 7], 3, [-0.75, 0.25, -0.5, -0.75]),
        ([3, 5, 7], [3, 7], 3, [1.25, 2.75, 1.75, -0.25]),
        (list(range(1, 10)), [2, 5, 8], 1, [-4.5, 1.5, 0.5, -1.5]),
        ([], [4], 3, [-0.5, -0.5, -2.25, -4.5]),
        ([3, 3], [3, 7], 3, [-4, -4, -4, -4]),
    ],
)
def test_worked_rewards(predicted, target, stage, expected):
    for weights, value in zip(WEIGHTS, expected, strict=True):
        sudoku = task(size=9, train_puzzles=1, eval_puzzles=0, stage=stage, **weights.model_dump())
        example = sudoku.examples("train")[0]
        example.info["target"] = target
        assert sudoku.score([answered(example, json.dumps({"values": predicted}))])[0].reward == value


def test_the_gap_form_scales_with_the_difference():
    assert SetReward().reward({1, 2, 3, 4}, {1}) - SetReward(cardinality_mismatch="gap").reward({1, 2, 3, 4}, {1}) == 2


def test_a_warning_where_garbage_beats_an_empty_list(capsys):
    ranks.PRINTED_ONCE.clear()
    task(penalty_malformed=9)
    assert not capsys.readouterr().out
    task(**WEIGHTS[3].model_dump())
    assert "malformed text outscores an empty list on targets of 1 or more" in capsys.readouterr().out


def test_parsing():
    assert parse_answer(' {"values": [3, "1", 2.0]}\n', 4) == {1, 2, 3}
    assert parse_answer('{"values":[]}', 4) == set()
    inside = ["3.9", "5", "0", "true", "null", "1,1", '1,"1"', "[1]", "NaN", '"x"', "9" * 5000, "[" * 5000]
    others = ['```{"values":[1]}```', '{"values":[1]} ok', '{"values":[1],"a":1}', '{"values":1}', "[1]", ""]
    others += ['{"values":[1],"values":[2]}', '[["values",[1]]]']
    for text in [*(f'{{"values":[{values}]}}' for values in inside), *others]:
        assert parse_answer(text, 4) is None, text


def test_the_parser_never_raises_and_accepts_only_what_json_does():
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        text = list('{"values":[1,3]}')
        for _ in range(rng.randint(1, 2)):
            text[rng.randrange(len(text))] = rng.choice(['"', "", " ", "2", "3", ",", "]", "-", ".", "\ud800"])
        if (digits := parse_answer("".join(text), 4)) is not None:
            assert sorted(digits) == sorted(map(int, json.loads("".join(text))["values"]))
            accepted += 1
    assert accepted > 10


@pytest.mark.parametrize("size", [4, 9])
def test_puzzles_are_valid_varied_and_disjoint(size):
    sudoku = task(size=size, empties=2 if size == 4 else None, train_puzzles=1500 if size == 4 else 20)
    train, held_out = sudoku.puzzles["train"], sudoku.puzzles["eval"]
    assert not train.keys() & held_out.keys()
    box = int(size**0.5)
    for grid, solution in held_out.items():
        assert grid.count("0") == (2 if size == 4 else 20)
        assert all(given in ("0", digit) for given, digit in zip(grid, solution, strict=True))
        for unit in (lambda i: i // size, lambda i: i % size, lambda i: (i // size // box, i % size // box)):
            assert len({(unit(i), digit) for i, digit in enumerate(solution)}) == size**2
    # Shuffles of one 4x4 pattern reach at most 192 of the 288 solved grids.
    assert len(set(train.values())) > (250 if size == 4 else 19)
    assert task(size=size, puzzle_seed=1).puzzles["eval"] != task(size=size).puzzles["eval"]


def test_oversampling_and_size_filters():
    def sizes(split, **settings):
        return Counter(len(example.info["target"]) for example in task(**settings).examples(split))

    usual = sizes("train")
    assert sizes("train", oversample=5) == {size: count * (5 if size > 1 else 1) for size, count in usual.items()}
    assert sizes("train", min_target_size=2, max_target_size=3) == {2: usual[2], 3: usual[3]}
    assert sizes("eval", oversample=5, min_target_size=2) == sizes("eval")
    assert sizes("eval", eval_min_target_size=2, eval_max_target_size=2) == {2: sizes("eval")[2]}
    with pytest.raises(UserError, match="leave no train cell"):
        task(min_target_size=5)


def test_metrics_and_a_file_of_puzzles(tmp_path):
    (tmp_path / "puzzles.txt").write_text("# two puzzles\n.234/3412/2143/4321\n\n1..4 3412 2143 4321\n")
    sudoku = task(eval_file=str(tmp_path / "puzzles.txt"))
    examples = list(sudoku.examples("eval"))
    assert [(e.info["cell"], e.completion) for e in examples] == [
        ([0, 0], '{"values":[1]}'),
        ([0, 1], '{"values":[2]}'),
        ([0, 2], '{"values":[3]}'),
    ]
    samples = list(map(answered, examples, ['{"values":[1]}', '{"values": [2, 4]}', "3"]))
    right, superset, malformed = (score.metrics for score in sudoku.score(samples))
    assert set(right.values()) == {0, 1} and [name for name in right if not right[name]] == ["wrong_values"]
    changed = {"exact_match": 0, "exact_match_size_1": 0, "precision": 0.5, "avg_set_size": 2}
    assert superset == right | changed | {"wrong_values": 1, "compact_rate": 0}
    assert set(malformed.values()) == {0}
    assert sudoku.summarize(samples) == {"solve_rate": 0.5, "one_digit_solve_rate": 1, "one_digit_exact_match": 1}
    # With two samples of each cell, the first try solves both puzzles and the second neither.
    twice = [answered(example, text) for example in examples for text in (example.completion, "")]
    assert sudoku.summarize(twice)["solve_rate"] == 0.5

    (tmp_path / "puzzles.txt").write_text("0234341221434321\n1100000000000000\n")
    with pytest.raises(UserError, match="line 2: this puzzle has no solution"):
        task(train_file=str(tmp_path / "puzzles.txt"))


def test_the_prompt_says_what_its_stage_means():
    prompts = [task(stage=stage).examples("train")[0].prompt for stage in (1, 2, 3)]
    assert [prompt.count("candidate if") for prompt in prompts] == [1, 2, 3]
    example = task(prompt_style="compact").examples("train")[7]
    row, column = example.info["cell"]
    assert example.prompt.index("?") == 2 + 4 * row + column
    assert example.prompt[2:18].replace("?", "0").replace(".", "0") == example.info["grid"]
