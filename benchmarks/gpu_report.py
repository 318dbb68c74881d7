"""The GPU check's report: a page to read, and beside it a JSON file from which the next command goes on."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .gpu_job import Result

Figures = dict[str, Any]
HEADLINE, EAGER, MERGED = "short GRPO", "short GRPO, no CUDA graph", "short GRPO, LoRA merged"
BESIDE_TRL = (HEADLINE, "long GRPO", "long prompts", "SFT")
MAX_GAP, MAX_UPDATE_SECONDS, LEAST_SPEEDUP = 0.05, 0.040, 3.0
TOKEN_TOLERANCE = 0.05  # of the completions' tokens. Now and then a random model samples its end token.


def on_trl(label: str) -> str:
    """The label of the check that gives TRL the same work."""
    return f"{label}, TRL"


def differences(ours: Figures, trl: Figures) -> list[str]:
    """In what the two trainers' work was not the same."""
    names = {"prompts_digest": "prompts", "rows": "rows", "trained_weights": "trained weights"}
    found = [name for key, name in names.items() if ours[key] != trl[key]]
    if abs(ours["completion_tokens"] / trl["completion_tokens"] - 1) > TOKEN_TOLERANCE:
        found.append("completion tokens")
    return found


class Report:
    def __init__(self, path: Path, parts: Mapping[str, Sequence[str]], gpu: str | None, setup: str, code: str) -> None:
        """`parts` has each part's labels. `setup` names the machine and versions, and `code` is the source's digest."""
        self.path, self.parts, self.gpu, self.setup, self.code = path, parts, gpu, setup, code
        self.saved = path.with_suffix(".json")
        self.results: dict[str, Result] = {}

    def load(self) -> str | None:
        """Take over the results of earlier commands. If they came from another setup, return that setup instead."""
        if not self.saved.exists():
            return None
        earlier = json.loads(self.saved.read_text())
        if earlier["setup"] != self.setup:
            return earlier["setup"]
        labels = {label for labels in self.parts.values() for label in labels}
        self.results = {label: Result(**fields) for label, fields in earlier["results"].items() if label in labels}
        return None

    def is_settled(self, label: str) -> bool:
        """Whether the check need not run again: it has passed, or it has failed with the code as it is now."""
        result = self.results.get(label)
        if result is None or result.status == "not run":
            return False
        return result.status == "ok" or result.code_digest == self.code

    def add(self, label: str, result: Result) -> None:
        self.results[label] = dataclasses.replace(result, code_digest=self.code)
        self.write()

    def write(self) -> None:
        results = {label: dataclasses.asdict(result) for label, result in self.results.items()}
        _replace(self.saved, json.dumps({"setup": self.setup, "results": results}, indent=1))
        sections = [[f"# GPU check\n\n{self.setup}"], self.targets(), self._beside_trl(), self._choices()]
        sections += [self._checks(part) for part in self.parts]
        for label, result in self.results.items():
            if result.error:
                sections.append([f"## Error of `{label}`\n\n```\n{result.error.rstrip()}\n```"])
        _replace(self.path, "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n")

    def failures(self, labels: Sequence[str]) -> list[str]:
        """Those of the checks that have failed, and their comparisons in which TRL did other work."""
        failed = [label for label in labels if label in self.results and self.results[label].status == "FAILED"]
        for label, ours, trl in self._pairs():
            if differences(ours, trl) and (label in labels or on_trl(label) in labels):
                failed.append(f"{label}: TRL's work differs")
        return failed

    def row(self, label: str) -> str:
        result = self.results.get(label, Result("not run", "no command has come to it yet"))
        summary = result.summary.replace("|", "/")
        if result.status != "not run" and result.code_digest != self.code:
            summary += "; **the code has changed since**"
        return f"| {label} | {result.status} | {result.seconds:.0f} | {summary} |"

    def targets(self) -> list[str]:
        ours, trl = self._figures(HEADLINE), self._figures(on_trl(HEADLINE))
        gap = update = speedup = f" | not measured: {self._why_missing(HEADLINE)}"
        rehearsal = None if self.gpu else "this is a rehearsal"
        if ours:
            gap = _verdict(f"{ours['gap']:.4f}", ours["gap"] < MAX_GAP, rehearsal)
            other_gpu = None if "H100" in (self.gpu or "") else "this GPU is no H100"
            is_fast = ours["update"] < MAX_UPDATE_SECONDS
            update = _verdict(f"{1000 * ours['update']:.1f} ms", is_fast, rehearsal or other_gpu)
            speedup = f" | not measured: {self._why_missing(on_trl(HEADLINE))}"
        if ours and trl:
            ratio = trl["step"] / ours["step"]
            other_work = "TRL's work differs" if differences(ours, trl) else None
            speedup = _verdict(f"{ratio:.2f}×", ratio >= LEAST_SPEEDUP, other_work or rehearsal)
        return [
            f"## Targets\n\n| Target for {HEADLINE} | Measured | Verdict |\n|---|---|---|",
            f"| `rollout/logprob_gap` is under {MAX_GAP} | {gap} |",
            f"| The update takes under {1000 * MAX_UPDATE_SECONDS:.0f} ms on an H100 | {update} |",
            f"| The step is at least {LEAST_SPEEDUP:.0f} times as fast as TRL's | {speedup} |",
        ]

    def _figures(self, label: str) -> Figures:
        return self.results[label].figures if label in self.results else {}

    def _why_missing(self, label: str) -> str:
        result = self.results.get(label)
        if result is None:
            return f"`{label}` has not run yet"
        return f"`{label}` failed" if result.status == "FAILED" else f"`{label}` did not run ({result.summary})"

    def _pairs(self) -> Iterator[tuple[str, Figures, Figures]]:
        for label in BESIDE_TRL:
            ours, trl = self._figures(label), self._figures(on_trl(label))
            if ours and trl:
                yield label, ours, trl

    def _beside_trl(self) -> list[str]:
        rows = []
        for label, ours, trl in self._pairs():
            unlike = differences(ours, trl)
            verdict = f"**No**: {', '.join(unlike)}" if unlike else "Yes"
            comparison = f"{trl['step'] / ours['step']:.2f}× | {verdict}"
            rows.append(f"| {label} | oneloop | {_times(ours)} | {_work(ours)} | {comparison} |")
            rows.append(f"| | TRL | {_times(trl)} | {_work(trl)} | | |")
        if not rows:
            return []
        return [
            "## Beside TRL\n\nTimes are medians in milliseconds, without the warm-up steps. Tokens are for one step.",
            "The work is the same if both had the same prompt ids, rows and number of trained weights, and completion",
            f"tokens within {TOKEN_TOLERANCE:.0%}.\n",
            "| Workload | Trainer | Step | Sampling | Update | Sync | Rows | Prompt tokens | Completion tokens "
            "| Trained weights | Speed-up | Same work |",
            "|---" * 12 + "|",
            *rows,
        ]

    def _choices(self) -> list[str]:
        measured = {label: self._figures(label) for label in (HEADLINE, EAGER, MERGED) if self._figures(label)}
        if not measured.keys() - {HEADLINE}:
            return []
        lines = [
            "## The CUDA graph, and LoRA as an adapter\n\nTimes are medians in milliseconds.\n",
            "| Check | Replayed micro-batches | LoRA in vLLM | Step | Sampling | Update | Sync | Gap |",
            "|---" * 8 + "|",
        ]
        for label, figures in measured.items():
            choices = f"{figures['replayed']:.0%} | {figures['lora']}"
            lines.append(f"| {label} | {choices} | {_times(figures)} | {figures['gap']:.4f} |")
        return lines

    def _checks(self, part: str) -> list[str]:
        header = f"## Part `{part}`\n\n| Check | Result | Seconds | Figures |\n|---|---|---|---|"
        return [header, *map(self.row, self.parts[part])]


def _verdict(measured: str, is_met: bool, why_not_judged: str | None) -> str:
    if why_not_judged:
        return f"{measured} | not judged: {why_not_judged}"
    return f"{measured} | {'met' if is_met else '**missed**'}"


def _times(figures: Figures) -> str:
    return " | ".join(f"{1000 * figures[part]:,.1f}" for part in ("step", "sample", "update", "sync"))


def _work(figures: Figures) -> str:
    counts = ("rows", "prompt_tokens", "completion_tokens", "trained_weights")
    return " | ".join(f"{figures[name]:,.0f}" for name in counts)


def _replace(path: Path, text: str) -> None:
    """Write the file at once, so that a kill leaves the old text or the new one."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
