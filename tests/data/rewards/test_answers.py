"""The built-in rewards read an answer as a careful person would."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from oneloop import Example, Sample
from oneloop.data.rewards import built_in
from oneloop.records.thinking import answer_of
from oneloop.tasks.sudoku.config import SudokuConfig
from oneloop.tasks.sudoku.task import SudokuTask
from tests.support.code_task import ALONE, code_task, played
from tests.support.runs import read_jsonl


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("  plain", "  plain"),
        ("<think>a</think>\n\nb", "b"),
        ("a</think>b", "b"),
        ("<think>a</think>b</think>c", "c"),
        ("<think>a", ""),
        ("<think>a <reasoning>b</reasoning> c", ""),
        ("<think>a</think>b<think>c", "b"),
        ("b\n<reasoning>a</reasoning>\n", "b"),
        ("[THINK]a[/THINK]b", "b"),
        ("<|channel>thought\na<channel|>b", "b"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "b"),
        ("<|channel|>analysis<|message|>a", ""),
    ],
)
def test_the_answer_is_what_stands_behind_the_thinking(text, answer):
    assert answer_of(text) == answer


def test_every_task_reads_that_answer(tmp_path):
    wrong = "def f(x):\n    return 0"
    replies = [f"<think>\n{wrong}\n</think>\n{ALONE}"], [f"<think>\n{ALONE}\n</think>\n{wrong}"], [f"<think>\n{ALONE}"]
    assert [action.score.rewards["accuracy"] for action in played(code_task(tmp_path, 1), *replies)] == [1, 0, 0]
    task = SudokuTask(SudokuConfig(name="sudoku", size=4, train_puzzles=1, eval_puzzles=0), 0)
    example = task.examples("train")[0]
    cases = [(f"<think>hm</think>{example.completion}", ""), (f"hm</think>{example.completion}", "<think>")]
    samples = [
        Sample(example, "", [], [], text, open_tag=tag) for text, tag in [*cases, (example.completion, "<think>")]
    ]
    assert [score.rewards["accuracy"] for score in task.score(samples)] == [1, 1, 0]
    assert Sample(Example(""), "", [], [], "perhaps 5", open_tag="<think>").answer == ""


BOTH = [
    ("So it is 3/4", "4", 0),
    ("It is 1/2", "0.5", 1),
    ("#### 12000", "1.2E+04", 1),
    ("It is 1.2e4", "1.2", 0),
    ("<think>maybe #### 7</think>It is 9", "9", 1),
    ("<think>perhaps 5", "5", 0),
    ("9", "<think>7</think>9", 1),
    ("#### 1,234 after 2 tries", "1234", 1),
    ("#### Step 1\nAdd them.\n#### Step 2\nIt is 9", "9", 1),
    ("#### 1. Costs\nIt is 9", "9", 1),
    ("9", "#### Step 1\nIt is 9", 1),
    ("#### 18 dollars\nI checked it 2 times.", "18", 1),
    (r"$\boxed{42}$ in 3 steps", "42", 1),
    (r"\boxed{70{,}000}", "70000", 1),
    (r"\boxed{-\$1,\!250}", "-1250", 1),
    (r"\boxed{2\sqrt{3}}", "3", 0),
    (r"\boxed{2\pi}", "2", 0),
    (r"\boxed{\frac{\pi}{2}}", "2", 0),
    (r"\boxed{7, 8}", "7", 0),
    ("<answer>9</answer> in 2 steps", "9", 1),
    ("The answer is 5. Check: 2+3", "5", 1),
    ("It takes 1 1/2 hours", "1.5", 1),
    ("It costs $18.00", "$18", 1),
    ("-1200", "($1,200.00)", 1),
    ("-1250.5", "(1250.5)", 1),
    ("-1250.5", "1,250.5-", 1),
    ("1250.5", "1250.5-", 0),
    ("($1,200)", "($1,200.00)", 1),
    ("(3.5)", "3.5", 1),
    ("5", "5.-", 1),
    ("5", "(5)", 1),
    ("0.5", "0,5", 1),
    ("50%", "0.5", 1),
    ("50%", "50", 1),
    ("0.5%", "50%", 0),
    ("1/3", "0.333333333", 1),
    ("0.33", "1/3", 0),
    ("0.3", "0.30000000000000004", 1),
    ("no idea", "7", 0),
    (r"\boxed{60^\circ}", "60", 1),
    ("#### 18 for 5 days", "18", 1),
    ("Here is how to get the answer:\n\n1. Add 48 and 24.\n2. She sold 72 clips.", "72", 1),
    ("Answer: 48 clips in April, and 24 in May. In total she sold 72.", "72", 1),
    ("Answer: 16 eggs - 7 eggs = 9 eggs", "9", 1),
    ("The answer is 45. No tax applies to the 3 shirts.", "45", 1),
    ("So after **3 weeks**, she has $120.", "120", 1),
    (r"She makes **\$18**.", "18", 1),
    ("It takes 90 minutes (1.5 hours).", "90", 1),
    ("It is Rs500", "500", 1),
    ("结果是-5", "-5", 1),
    ("$\\boxed{5}$\n#### Verification", "5", 1),
    ("The total is 18.\n####", "18", 1),
    ("#### 10% discount\n80 * 0.9 = 72\nThe price is $72.", "72", 1),
    ("#### Step 1\nThat leaves 9 eggs.\n#### Step 2", "2", 0),
    ("\\boxed{18}\nWait, that is wrong. The answer is 20.", "20", 1),
    (r"\boxed{36 \div 2 = 18}", "18", 1),
    (r"\boxed{2x+1}", "2", 0),
    (r"\boxed{(3,4)}", "3.4", 0),
    (r"\boxed{(0.25)}", "0.25", 1),
    (r"They are $\boxed{2}$ and $\boxed{3}$.", "3", 0),
]


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        *BOTH,
        ("3 and 4 make 7.", "3+4\n#### 7", 1),
        ("That makes...42", "42", 1),
        ("about .5", "0.5", 1),
        ("so \N{MINUS SIGN}5", "-5", 1),
        ("pages 3-5", "-5", 0),
        ("7, or rather 8", "7", 0),
        ("The answer is 7. Wait, it is 8.", "8", 1),
        ("#### 7 or 8", "7", 0),
        ("#### 3 + 4 = 7", "7", 1),
        ("#### Final answer\nShe pays **$18** for 3 days.", "18", 1),
        ("The area is 25 cm^2", "25", 1),
        ("The area is 25 m²", "25", 1),
        ("So x_1 = 4, of H2O", "4", 1),
        ("It is $1.5 million", "1,500,000", 1),
        ("The digits are 1,2,3", "3", 1),
        ("At 3:45", "45", 0),
        ("It is 1/0", "0", 0),
        ("1e999999999", "1", 0),
        (r"\boxed{1", "1", 0),
        ("The answer is 7 or 8.", "8", 0),
        ("7", "seven", None),
        ("0", "#DIV/0!", None),
        ("2", r"\sqrt{2}", None),
    ],
)
def test_final_number(answer, reference, expected):
    assert built_in.final_number([answer], [reference]) == [expected]


def test_math_answer():
    cases = [
        *BOTH,
        (r"So $\boxed{\frac{\sqrt{2}}{2}}$", r"\frac{1}{\sqrt{2}}", 1),
        (r"#### 2\sqrt{3}", r"It is $\sqrt{12}$", 1),
        (r"\boxed{2, 1}", "1,2", 1),
        (r"\boxed{(3,5)}", "3.5", 0),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        ("$2+3$", "3", 0),
        (r"\boxed{\text{no solution}}", "no solution", 1),
        (r"It is $\frac{1}{3}$", "0.3333333", 1),
        *((text, text, 1) for text in ("x^2", "(3, 4)", "B", "1, 2", "<answer>2x+1</answer>")),
    ]
    answers, references, _ = zip(*cases, strict=True)
    assert list(zip(answers, references, built_in.math_answer(answers, references), strict=True)) == cases


def spellings(value):
    """Ways to write a positive fraction, each from its digits alone."""
    top, bottom = value.as_integer_ratio()
    whole, rest = divmod(top, bottom)
    forms = [
        f"{top}/{bottom}",
        f"{2 * top} / {2 * bottom}",
        rf"\frac{{{top}}}{{{bottom}}}",
        rf"\dfrac{{{top:,}}}{{{bottom}}}",
    ]
    if whole and rest and bottom < 100:
        forms += [f"{whole} {rest}/{bottom}", rf"{whole}\frac{{{rest}}}{{{bottom}}}"] + [f"{whole}½"] * (bottom == 2)
    if 10**4 % bottom:
        return forms
    decimal = (Decimal(top) / bottom).normalize()
    grouped, (mantissa, power) = f"{decimal:,f}", f"{decimal:E}".split("E")
    raised = str(int(power)).translate(str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"))
    forms += [
        f"{decimal:f}",
        f"{decimal:.4f}",
        *(grouped.replace(",", s) for s in (",", "{,}", r"\,", " ", "\u202f", "'")),
    ]
    forms += [f"{mantissa}E{int(power):+03}", f"{mantissa}e{int(power)}", f"{mantissa}×10{raised}"]
    forms += [rf"{mantissa} \times 10^{{{int(power)}}}", f"{mantissa} * 10^{int(power)}"]
    forms += [f"${grouped}", rf"\${grouped}", f"€ {grouped}", f"{grouped} €", f"£{decimal:,.4f}", f"{grouped} USD"]
    return [*forms, f"{decimal:,.4f}".translate(str.maketrans(",.", ".,")), f"{decimal * 100:f}%"]


def test_numbers_in_every_form():
    rng = random.Random(0)
    frames = ["{}", "It is {}.", "3 + 4 = 7\n#### {}", "#### Step 1\nAdd 2.\n\n#### Result\n**{}**", "So ${}$"]
    frames += [r"\boxed{{{}}} in 2 steps", "<think>#### 6</think>The answer is {} for 5 days.", "<answer>{}</answer>"]
    for _ in range(2000):
        value = Fraction(rng.randint(1, 10 ** rng.randint(1, 9)), rng.choice([1, 1, 2, 3, 4, 7, 8, 100, 625]))
        sign = rng.choice([1, 1, -1])

        def write(number, frames=frames, sign=sign):
            return rng.choice(frames).format(rng.choice("-−") * (sign < 0) + rng.choice(spellings(number)))

        answers = [write(value), write(value + 1), write(value, sign=-sign)]
        reference = write(value, ["{}", "{}", *frames])
        assert built_in.final_number(answers, [reference] * 3) == [1, 0, 0], (answers, reference)


def test_no_text_makes_a_reward_raise():
    rng = random.Random(0)
    bits = [*"0123456789.,/ -^{}()$%e\n*½²=:", "####", r"\boxed{", r"\frac", "10^", "answer is ", "**", "٣", "9" * 5000]
    for _ in range(1500):
        text = "".join(rng.choices(bits, k=rng.randrange(12)))
        assert built_in.final_number([text], [text]) in ([1], [None]), text


def test_gsm8k_references_equal_themselves_and_not_one_more(public_data):
    references = [
        row["answer"] for split in ("train", "test") for row in read_jsonl(public_data / f"gsm8k/{split}.jsonl")
    ]
    solutions = [reference.rpartition("#### ") for reference in references]
    off = [f"{work}#### {int(number.replace(',', '')) + 1}" for work, _, number in solutions]
    assert built_in.final_number(references, references) == [1] * 1200
    assert built_in.final_number([f"It is {number}." for *_, number in solutions], references) == [1] * 1200
    assert built_in.final_number(off, references) == built_in.final_number(references, off) == [0] * 1200


def test_exact_match():
    answers = [" 007\n", "7", "YES", "<think>no</think><answer>a\nb</answer>", "<think>yes", "cafe\u0301", "x"]
    references = ["007", "007", "yes", "a\r\nb", "yes", "café", None]
    assert built_in.exact_match(answers, references) == [1, 0, 0, 1, 0, 1, None]
    assert built_in.exact_match(answers, references, ignore_case=True) == [1, 0, 1, 1, 0, 1, None]
