"""The prompts that the speed and memory benchmarks share."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen3_5Config

from oneloop.tasks.sudoku.config import SudokuConfig
from oneloop.tasks.sudoku.task import SudokuTask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = f"{Path(__file__).with_name('reward.py')}:varied"
HINT = "Cross out each digit in the row, then each in the column, and then each one in the box. "  # 22 tokens


def write_hybrid(folder: Path) -> Path:
    """Qwen3.5-0.8B's proportions at 107M weights, all random, with SmolLM2's tokenizer and a tiny vision tower."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16, "vocab_size": len(tokenizer)}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 1, "eos_token_id": tokenizer.eos_token_id}
    text |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "tie_word_embeddings": True}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 512}
    torch.manual_seed(0)
    config = Qwen3_5Config(text_config=text, vision_config=tower, tie_word_embeddings=True)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def sudoku(count: int, common_start: bool = True) -> list[dict[str, Any]]:
    """The reference sweep's shape: 9x9 prompts, each of another puzzle, and 200 tokens of context.

    They open with the same instructions, unless a numbered system message sets them apart from the start.
    """
    task = SudokuTask(SudokuConfig(name="sudoku", train_puzzles=count, eval_puzzles=0, penalty_malformed=99), 0)
    rows = []
    for number, example in enumerate(task.examples("train")[::20]):
        system = [{"role": "system", "content": "Be exact." if common_start else f"{number} is next."}]
        # Without its line on the format, the prompt has the length of the sweep's.
        text = re.sub("Reply with.*\n", "", str(example.prompt))
        rows.append({"prompt": system + user(text), "privileged_context": f"{number}. {HINT * 9}"})
    return rows


def gsm8k(folder: Path, count: int, words: range = range(1000)) -> list[dict[str, Any]]:
    """The first problems whose questions have so many words."""
    problems = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    rows = [
        {"prompt": user(p["question"]), "completion": p["answer"]}
        for p in problems
        if len(p["question"].split()) in words
    ]
    return rows[:count]
