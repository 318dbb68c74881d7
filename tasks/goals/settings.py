"""Every setting of `goal_contexts.py`, with its type and default."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from oneloop.data.files.sources import DataSource
from oneloop.settings import environment, paths
from oneloop.settings.fields import Count, Factor, Section, Share, Shorthand, Text
from oneloop.settings.load import merge, parse_overrides, read_settings
from oneloop.settings.paths import ModelPath
from oneloop.settings.validate import validate
from oneloop.tasks.llm_client import ServerConfig

Arm = Literal["base", "base_again", "context", "placebo", "focus", "distilled", "distilled_context"]
ArmPair = Annotated[list[Arm], Field(min_length=2, max_length=2)]
USUAL_PAIRS: list[list[Arm]] = [
    ["distilled", "base"],
    ["context", "base"],
    ["focus", "base"],
    ["placebo", "base"],
    ["context", "placebo"],
    ["base_again", "base"],
]


class _LocalModel(Shorthand):
    path: ModelPath
    """A hub name or a folder. A bare string stands for this key alone."""


class LocalChatConfig(_LocalModel):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=lambda: {"enable_thinking": False})
    """Arguments of the chat template. The judge's arms take the training run's instead."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` chooses as it does for `train.precision`."""
    batch_tokens: PositiveInt = 16384
    """Prompt tokens per forward pass. A memory knob."""


class LocalEmbeddingConfig(_LocalModel):
    pooling: Literal["mean", "first", "last"] = "mean"
    """The tokens whose states make the vector, as the model's card says."""


class _Provider(Section):
    local: Any = None
    server: ServerConfig | None = None
    """An OpenAI-compatible server, such as `vllm serve` or OpenRouter."""

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if (self.local is None) == (self.server is None):
            raise ValueError("give `local` or `server`, and set the other to null")
        return self


class ChatConfig(_Provider):
    local: LocalChatConfig | None = None
    """A model that runs in this process, on the built-in engine."""


class EmbeddingConfig(_Provider):
    local: LocalEmbeddingConfig | None = None
    """A model that runs in this process."""


class PrepareConfig(Section):
    source: DataSource | None = None
    """The conversations: WildChat rows, OpenAI messages, ShareGPT, or turns keyed by id."""
    min_turns: PositiveInt = 3
    """Leave out conversations with fewer user turns."""
    max_characters: PositiveInt | None = None
    """Leave out longer conversations."""
    language: Text | None = "English"
    """Leave out rows whose `language` column names another. Null: keep all."""
    keep_flagged: bool = False
    """Keep rows that are marked `toxic` or `redacted`."""
    malformed: Literal["error", "drop"] = "error"
    """What to do with a malformed conversation."""
    max_conversations: PositiveInt | None = None
    """Stop reading once so many have passed the filters."""
    eval_conversations: NonNegativeInt = 50
    """Held out for evaluation during training."""
    test_conversations: NonNegativeInt = 0
    """Held out for the judge alone. With 0, it uses those of evaluation."""


class GoodConfig(Section):
    new_goals: PositiveInt = 8
    """Most goals proposed in a turn."""
    duplicate_cosine: Share = 0.9
    """Goals at least this similar are one, in the newer wording."""
    fresh_sets: PositiveInt = 2
    """Goal sets proposed in a turn, each around a goal that is far from the other sets."""
    mutated_sets: NonNegativeInt = 1
    """Revisions of the leading set proposed in a turn."""
    set_size: PositiveInt = 6
    """Most goals in a set."""
    set_comparisons: PositiveInt = 12
    """Pairs of sets compared in a turn."""
    comparison_leader_weight: Factor = 0.0
    """λ in the weight 1/(a+b−1) + λμ with which a set is drawn for comparison."""
    randomize_comparison_order: bool = True
    """False always shows the older of a pair first."""
    win_evidence: Factor = 2.0
    """Added to the winner's a and the loser's b."""
    tie_evidence: Factor = 1.0
    """Added to both a if both are plausible, and to both b if neither is."""
    decay: Share = 0.8
    """Each turn first scales a−1 and b−1 by this."""
    max_goals: PositiveInt = 45
    """The pool's cap."""
    goal_comparisons: NonNegativeInt = 32
    """Pairs of single goals compared in a turn that leaves the pool over its cap."""
    diversity_weight: Factor = 0.5
    """In pruning, a goal scores μ minus this times its highest cosine to a kept goal."""
    max_sets: PositiveInt = 10
    """Sets kept after each turn."""
    other_goals: NonNegativeInt = 6
    """Most goals shown below the focus. They come from the other sets that are more likely than not."""
    temperature: Factor = 0.7
    """Of proposals. Verdicts are greedy."""
    max_tokens: PositiveInt = 512
    """Of a proposal."""
    attempts: PositiveInt = 3
    """Times that a proposal is asked for before a reply without goals fails the conversation."""

    @model_validator(mode="after")
    def _leader_fits(self) -> Self:
        if self.set_size > self.max_goals:
            raise ValueError("set_size cannot exceed max_goals")
        return self


class PrecomputeConfig(Section):
    chat: ChatConfig | None = None
    """The model that proposes and compares goals."""
    embedding: EmbeddingConfig | None = None
    """The model that embeds goals."""
    good: GoodConfig = Field(default_factory=GoodConfig)
    workers: PositiveInt = 16
    """Conversations in progress at once. A `local` chat model takes one at a time."""
    num_shards: PositiveInt = 1
    """Processes that share the work, strided over the sorted ids."""
    shard_index: NonNegativeInt = 0
    """This process's shard."""
    traces: bool = True
    """Write each conversation's proposals, verdicts and posteriors."""

    @model_validator(mode="after")
    def _shard_exists(self) -> Self:
        if self.shard_index >= self.num_shards:
            raise ValueError("shard_index must be below num_shards")
        return self


class JudgeConfig(Section):
    run: Text | None = None
    """The training run's folder. It supplies the start model, `final/` and the form of the teacher's prompt."""
    chat: ChatConfig | None = None
    """The model that compares replies."""
    base: ChatConfig | None = None
    """Where the start model answers. Unset: the run's `model.path`, in this process."""
    distilled: ChatConfig | None = None
    """Where the trained model answers. Unset: the run's `final/`, in this process."""
    pairs: Annotated[list[ArmPair], Field(min_length=1)] = USUAL_PAIRS
    """The arms to compare. A win rate is that of the first."""
    items: PositiveInt = 300
    """Most turns to judge, the same for every pair."""
    max_prompt_tokens: PositiveInt | None = None
    """Leave out turns whose plain prompt is longer."""
    max_new_tokens: PositiveInt = 1024
    """Of a reply."""
    temperature: Factor = 0.7
    """Of replies. 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Nucleus cut-off of replies."""
    top_k: PositiveInt | None = 20
    """Top-k cut-off of replies. Null: none, for servers that refuse the field."""
    batch_size: Count = 64
    """Replies or verdicts asked for, and then saved, at once."""
    resamples: Annotated[int, Field(gt=0, le=10**6)] = 2000
    """Of the bootstrap over conversations."""

    @model_validator(mode="after")
    def _two_arms(self) -> Self:
        if any(first == second for first, second in self.pairs):
            raise ValueError("a pair needs two arms. `base_again` is the base model with other seeds")
        return self


class GoalsConfig(Section):
    seed: int = 0
    """The root of all randomness."""
    output_dir: Text
    """The folder of all steps. Unset: `runs/goals/` and the config's name. The same command resumes."""
    prepare: PrepareConfig = Field(default_factory=PrepareConfig)
    precompute: PrecomputeConfig = Field(default_factory=PrecomputeConfig)
    judge: JudgeConfig = Field(default_factory=JudgeConfig)

    @property
    def folder(self) -> Path:
        return Path(paths.absolute(self.output_dir))

    @property
    def table_file(self) -> Path:
        return self.folder / "contexts.json"

    def split_file(self, split: str) -> Path:
        return self.folder / f"{split}.json"


def load_settings(path: Path, overrides: Sequence[str] = ()) -> GoalsConfig:
    settings = merge({"output_dir": f"runs/goals/{path.stem}"} | read_settings(path), parse_overrides(overrides))
    return validate(GoalsConfig, environment.expand(settings), root=GoalsConfig)
