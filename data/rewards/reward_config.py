"""The config keys of one reward."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from oneloop.settings.fields import FLOAT32, Share, Shorthand
from oneloop.settings.paths import CodeReference, ModelPath

LONGEST_PAUSE = 60.0  # seconds between two tries of a call


class RewardModelConfig(Shorthand):
    """The config of a reward that a sequence classifier computes."""

    path: ModelPath
    """The hub name or folder of a sequence classifier. A string in place of this section sets just this key."""
    label: str | NonNegativeInt | None = None
    """For a model with several outputs, the name or index of the one whose probability is the reward.
    With a single output, the logit itself is the reward."""
    input: Literal["auto", "chat", "text", "pair", "completion"] = "auto"
    """What the model reads. `chat` applies its chat template, `text` joins prompt and completion, `pair` passes them
    as a sentence pair, and `completion` omits the prompt. `auto` is `chat` if it has a template, or else `text`."""
    batch_tokens: Annotated[int, Field(gt=0, le=1 << 24)] = 8192
    """The most tokens in one forward pass of the reward model, including padding. Lower it to save memory."""


class RewardConfig(Shorthand):
    """One entry of `task.rewards`."""

    function: CodeReference | None = None
    """A built-in reward, `file.py:name` or `package.module.name`. A bare string stands for this key alone."""
    model: RewardModelConfig | None = None
    weight: Annotated[float, Field(ge=-FLOAT32, le=FLOAT32)] = 1.0
    """The reward's factor in the sum of all rewards."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments. A factory is called with them, and returns the function."""
    timeout_seconds: PositiveFloat | None = 600.0
    """Limit on one call, which scores a rank's share of a step or an evaluation. Past it the call fails. Null: none."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 0
    """Further tries of a call that fails: it raises, is late, or returns what is no reward."""
    retry_seconds: Annotated[float, Field(ge=0, le=LONGEST_PAUSE)] = 1.0
    """The pause before the first retry. It doubles each time, up to a minute."""
    on_error: Literal["stop", "ungraded"] = "stop"
    """After the last try: save the last step and stop, or go on with that call's samples ungraded."""
    max_failed_share: Share = 0.25
    """With `ungraded`: the run stops once it has failed on more than this share of 20 steps' samples."""
    isolated: bool = False
    """Run it in a process of its own, which survives any hang or crash but shares no state with the trainer."""

    @model_validator(mode="after")
    def _check_function_or_model(self) -> Self:
        """Require exactly one of `function` and `model`, and refuse `args` and `isolated` beside a model."""
        if (self.function is None) == (self.model is None):
            raise ValueError("give either `function` or `model`")
        for key in ("args", "isolated"):
            if self.model and getattr(self, key):
                raise ValueError(f"`{key}` is for a function, and can have no effect on a model")
        return self
