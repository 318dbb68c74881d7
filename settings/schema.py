"""Every setting, with its type and default. A task's or objective's own keys stand beside its class."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from oneloop.settings import environment, secrets
from oneloop.settings.fields import FLOAT32, Count, Factor, Interval, PositiveFactor, Section, Share, Shorthand, Text
from oneloop.settings.paths import CodeReference, ModelPath

COLDEST = 1e-30  # logits over a lower temperature overflow
MAX_SAMPLES = 1 << 20  # of a step, all of which every rank holds
MAX_EVALUATED = 1 << 24
TOOL_TURNS = 8


class LoraConfig(Section):
    rank: Annotated[int, Field(gt=0, le=16384)] = 32
    """Rank of the adapter."""
    alpha: PositiveFactor | None = None
    """The update is scaled by alpha / rank. Unset: twice the rank."""
    targets: list[Text] | None = None
    """Names of the linear layers to adapt, such as `q_proj`. Unset: all but the head and MoE routers."""


class ModelConfig(Section):
    path: ModelPath
    """A hub name, a folder, a run's `final/`, `best/` or checkpoint, or the YAML of a model to start at random."""
    lora: LoraConfig | None = None
    """Train an adapter. A run that starts from an adapter goes on training it either way."""
    base: ModelPath | None = None
    """Where `path` is an adapter: the model that it was trained on, if that is no longer where the adapter says."""
    train_vision: bool = False
    """Also train the vision tower and its projector. With `lora`, the adapter covers their linear layers."""


class ToolConfig(Shorthand):
    function: CodeReference
    """`python`, `file.py:name` or `package.module.name`. A bare string stands for this key alone."""
    args: dict[str, Any] = Field(default_factory=dict)
    """If it is a class: the arguments of the one instance that is then called."""


class TaskConfig(Section):
    name: CodeReference
    """A built-in task, or `file.py:Class`."""
    system_prompt: str | None = None
    """Goes before every prompt that has no system message."""
    chat_template: bool = True
    """False sends prompts as plain text, for base models."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the chat template, such as `{enable_thinking: false}`."""
    stop: list[Text] = Field(default_factory=list)
    """Strings that end a completion. The string stays in its text."""
    overlong_prompts: Literal["error", "drop"] = "error"
    """What to do at start-up with an example that is over the limit."""
    timeout_seconds: PositiveFloat | None = None
    """Limit on one call of the task's `score` or `prompts`, for a rank's share of a turn. Past it the run stops."""
    tools: list[ToolConfig] = Field(default_factory=list)
    """Functions that the model may call."""
    environment: CodeReference | dict[str, CodeReference] | None = None
    """A class with one instance per episode, whose public methods are tools. Or several, by a row's `environment`."""
    train_turns: Literal["last", "all"] = "last"
    """Which of a conversation's assistant turns are its reference. A turn whose `weight` is 0 never is."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the model's image processor, such as `{do_image_splitting: false}` or `{max_pixels: 401408}`."""

    @property
    def plays_with_tools(self) -> bool:
        return bool(self.tools or self.environment)


class ObjectiveConfig(Section):
    name: CodeReference = "grpo"
    """A built-in objective, or `file.py:Class`."""


class VllmConfig(Section):
    gpu_memory_utilization: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Share of each GPU for vLLM, with its weights. Unset: a cache that holds a step's samples, as far as they fit."""
    sleep: bool | Literal["auto"] = "auto"
    """Give vLLM's memory back during the update; `auto` does where both do not fit."""
    lora: Literal["auto", "adapter", "merged"] = "auto"
    """`merged` decodes faster, but in bf16 loses small updates. `auto` serves an adapter wherever vLLM can."""
    sync_bucket_mib: PositiveInt = 512
    """Size of the weights that one collective of a sync gathers. A larger tensor travels alone."""
    tensor_parallel: PositiveInt = 1
    """Ranks that share one engine."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `vllm.LLM`."""


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` takes vLLM on CUDA where it is installed, else the built-in engine."""
    group_size: PositiveInt = 8
    """Samples per prompt."""
    max_new_tokens: PositiveInt = 256
    """The completion limit, for each turn."""
    max_prompt_tokens: PositiveInt = 1024
    """The prompt limit. It shrinks to what `max_model_len` leaves beside the completion limit."""
    max_model_len: PositiveInt | None = None
    """The engine's context. Unset: the two limits together, times `turns` without a handoff. At most the model's."""
    temperature: Annotated[float, Field(ge=COLDEST, le=FLOAT32)] = 1.0
    """For sampling, and for the log-probabilities of the policy and distillation terms."""
    top_p: float = 1.0
    """Must be 1: the trainer normalises over the whole vocabulary, so the sampler has to."""
    resample_rounds: Annotated[int, Field(ge=0, le=10**6)] = 0
    """Dynamic sampling: up to so many times a step, new prompts replace those whose rewards are all equal."""
    overlong_buffer: NonNegativeInt = 0
    """Tokens below the completion limit at which a soft penalty on length begins. 0: none."""
    overlong_penalty: PositiveFactor = 1.0
    """What that penalty grows to at the limit."""
    agents: Annotated[int, Field(gt=0, le=1024)] = 1
    """Agents that answer each example, for one shared reward."""
    sharing: Literal["adapters", "separate", "shared"] | None = None
    """The agents' weights. Unset: `adapters` with LoRA, else `separate`."""
    joint: Literal["aligned", "cross"] = "aligned"
    """Score reply g with reply g, or every combination of the agents' replies."""
    turns: Annotated[int, Field(gt=0, le=10**5)] = 1
    """Most turns per example. Unset with tools: 8."""
    handoff: Literal["random", "best", "none"] = "random"
    """Which scored joint action the next turn builds on. `none`, which tools imply: each sample is an episode."""
    lock_step: bool = False
    """With tools: wait for all episodes after each turn. It is slower, and a run then repeats bit for bit."""
    tool_timeout_seconds: PositiveFloat | None = 120.0
    """Limit on one call of a tool. Past it the model gets an error, and goes on. Null: none."""
    tool_concurrency: PositiveInt | None = None
    """Calls that run at once on each rank. Unset: plain functions run one at a time, and async ones at once."""
    max_tool_result_tokens: Annotated[int, Field(ge=64, le=2**16)] = 2048
    """A longer result loses its middle. So does one that would take over half of the context that is left."""
    turn_weights: list[Factor] = Field(default_factory=list)
    """Each turn's weight in the loss. Those left out are 1."""
    stop_reward: float | None = None
    """An example has no further turn once its mean reward reaches this."""
    max_logprob_gap: PositiveFloat | None = None
    """A larger `rollout/logprob_gap` stops the run. Unset: 0.01 in fp32, 0.15 in bf16."""
    batch_size: Count = 256
    """Samples that the built-in engine decodes at once on each rank. A memory knob."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)

    @field_validator("top_p")
    @classmethod
    def _whole_vocabulary(cls, value: float) -> float:
        if value != 1:
            raise ValueError("training needs 1.0, since a cut-off sampler biases the gradient (see eval.top_p)")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.overlong_buffer > self.max_new_tokens:
            raise ValueError("overlong_buffer cannot exceed max_new_tokens")
        return self

    @property
    def has_episodes(self) -> bool:
        """Whether each sample is a whole episode, which goes through all of its turns apart from its group."""
        return self.handoff == "none"

    @property
    def is_plain(self) -> bool:
        """Whether one agent answers each prompt in one turn, without tools."""
        return self.agents == 1 and self.turns == 1 and not self.has_episodes

    @property
    def policies(self) -> int:
        """How many sets of weights the agents have."""
        return 1 if self.sharing == "shared" else self.agents


class GateConfig(Section):
    at_least: dict[str, float] = Field(default_factory=dict)
    """Evaluation metrics and their floors, such as `{eval/exact_match: 0.98}`."""
    at_most: dict[str, float] = Field(default_factory=dict)
    """Evaluation metrics and their ceilings."""
    min_steps: NonNegativeInt = 0
    """The gate stays shut before this step."""
    required: bool = False
    """Stop the run with an error if the phase reaches its step cap without meeting the gate."""

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if not self.at_least and not self.at_most:
            raise ValueError("a gate needs at_least or at_most")
        return self


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Batches to train on. Unset: as `epochs` says."""
    epochs: PositiveFactor | None = None
    """Passes over the examples, in place of `steps`. With neither, one."""
    gate: GateConfig | None = None
    """End the phase at the first evaluation that meets all these bounds."""
    prompts_per_step: Annotated[int, Field(gt=0, le=MAX_SAMPLES)] = 4
    """Examples per step, over all ranks."""
    minibatches: PositiveInt = 1
    """Split each batch by prompt, with one optimizer step per part."""
    passes: Annotated[int, Field(gt=0, le=10**5)] = 1
    """Times that each batch is trained on."""
    optimizer: CodeReference = "adamw"
    """`adamw`, `muon`, or a function or class that makes one: `file.py:name`, or a path such as `torch.optim.SGD`."""
    optimizer_args: dict[str, Any] = Field(default_factory=dict)
    """Its further keyword arguments, such as `{eps: 1e-15}`."""
    lr: Factor = 2e-6
    """Peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The rate after warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly to `lr`."""
    min_lr_ratio: Share = 0.0
    """Where a linear or cosine schedule ends, as a share of `lr`."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    """AdamW's decay rates."""
    weight_decay: Factor = 0.0
    """Decoupled weight decay, on every trained tensor."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the gradient to this norm. Null: never."""
    router_aux_loss_coef: Factor = 0.0
    """Weight of the routers' balancing loss in a mixture of experts. It costs one more forward pass."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the computation. `auto` is bf16 if every GPU has compute capability 8.0 or more, and else fp32.
    Trained weights and optimizer state are always fp32."""
    sharding: Literal["auto", "gathered", "full"] = "auto"
    """`gathered` gathers weights and reduces gradients once a step, `full` in each pass. `auto`: what fits."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Tokens per forward pass on each rank, which never change the result. `auto`: 8192 on a GPU, if they fit."""
    logit_chunk_tokens: PositiveInt | Literal["auto"] = "auto"
    """Positions whose logits exist at once; a quarter as many in distillation. `auto`: as the memory plan says."""
    compile: bool = False
    """Compile each layer, and the work on a chunk of logits, with `torch.compile`."""
    cuda_graph: bool | Literal["auto"] = "auto"
    """Replay the forward and backward pass as CUDA graphs. `auto`: on a GPU, for small micro-batches, if they fit."""
    share_prefix: bool = True
    """Compute each prompt once per group. False gives the same gradient, more slowly."""
    activation_checkpointing: bool | Literal["auto", "selective"] = "auto"
    """Recompute each layer in the backward pass; `selective` keeps matmuls and attention. `auto`: if need be."""
    attention: Literal["auto", "flash-attn", "varlen", "sdpa", "padded"] = "auto"
    """The kernel of the packed pass, or `padded` for the stock model on padded rows."""
    shard_group_size: PositiveInt | Literal["node"] | None = None
    """Hybrid sharding: shard within groups of this many ranks, replicate across them. Unset: over all ranks."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.minibatches > self.prompts_per_step:
            raise ValueError("minibatches cannot exceed prompts_per_step")
        return self


class EvalConfig(Section):
    every: Interval = 100
    """Steps between evaluations; there is one before training and one at the end. 0: none."""
    max_examples: PositiveInt | None = None
    """Use only the first so many held-out examples of each set."""
    samples: PositiveInt = 1
    """Per example. Above 1, scores are avg@k."""
    temperature: Factor | None = None
    """0 is greedy. Unset: greedy for one sample, else `rollout.temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus cut-off, for evaluation only."""
    top_k: PositiveInt | None = None
    """Top-k cut-off, for evaluation only."""
    accuracy_reward: Text | None = None
    """For `evaluate.py`: the reward that means right, or `reward` for their sum. Unset: `accuracy`, if there is one."""
    pass_threshold: float = 1.0
    """For `evaluate.py`: a sample is right if that reward reaches this."""
    max_unmeasured_share: Share = 0.0
    """A score that misses a larger share of its samples chooses no `best/`, meets no gate and wins no sweep."""
    loss: bool | Literal["auto"] = "auto"
    """Report the objective's loss as `eval/loss`; `auto` does for `sft`, and where the task has no rewards."""
    metric: str | None = None
    """Chooses `best/`. Unset: the task's headline metric, else `eval/loss`.
    `SET/NAME` picks another set than the first."""
    goal: Literal["auto", "max", "min"] = "auto"
    """Whether more of `metric` is better; `auto` minimises `eval/loss` alone."""


class CheckpointConfig(Section):
    every: Interval = 200
    """Steps between checkpoints; there is also one at the end. 0: only on a signal or a failure."""
    keep: PositiveInt = 2
    """Newest checkpoints to keep."""
    save_final: bool = True
    """False writes no `final/` at the end of the run."""
    allow_changed_data: bool = False
    """Resume although the training or held-out data is no longer what the run has seen so far."""


class LogConfig(Section):
    rollouts_every: Interval = 50
    """Steps between files of samples, beside the first and the last step and each evaluation. 0: none at all."""
    profile_step: PositiveInt | None = None
    """Write a profiler trace of this step to `profile/`."""
    wandb: bool = False
    """Also log to Weights & Biases. `WANDB_ENTITY`, `WANDB_PROJECT` and `WANDB_MODE` say where."""


class Config(Section):
    """One phase, or a whole run that has no phases."""

    seed: int = 0
    """The root of all randomness."""
    output_dir: Text
    """The run folder. Unset: `runs/` and the config's name. The same command resumes."""
    phase: str | None = None
    """Set by the loader to the phase's name, which enters the order of the data."""
    model: ModelConfig
    task: SerializeAsAny[TaskConfig]
    objective: SerializeAsAny[ObjectiveConfig]
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    log: LogConfig = Field(default_factory=LogConfig)

    _references: dict[tuple[str, ...], str] = PrivateAttr(default_factory=dict)  # its values with `${env:NAME}`

    def as_written(self) -> dict[str, Any]:
        """The settings to save or to show: with each `${env:NAME}` unexpanded, and without secrets."""
        return environment.as_written(self.model_dump(mode="json"), self._references)

    def hidden_keys(self) -> list[tuple[str, ...]]:
        """The keys whose values `as_written` does not show."""
        values = secrets.values_by_path(self.model_dump(mode="json"))
        return [path for path, written in secrets.values_by_path(self.as_written()).items() if written != values[path]]

    @model_validator(mode="after")
    def _tools_imply_episodes(self) -> Self:
        if self.task.plays_with_tools:
            self.rollout.turns = self.rollout.turns if "turns" in self.rollout.model_fields_set else TOOL_TURNS
            self.rollout.handoff = "none" if self.rollout.handoff == "random" else self.rollout.handoff
        return self

    @property
    def eval_temperature(self) -> float:
        usual = 0.0 if self.eval.samples == 1 else self.rollout.temperature
        given = self.eval.temperature
        return usual if given is None else given if given >= COLDEST else 0.0
