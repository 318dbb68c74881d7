"""All that can be built and checked before any weights load."""

import importlib.util
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from oneloop import memory
from oneloop.configs import plugins
from oneloop.configs.load import Run
from oneloop.configs.schema import Config
from oneloop.data.chat import ChatFormat
from oneloop.data.task import Task
from oneloop.losses.objective import Objective, TaskFacts
from oneloop.models.agents import policy_count
from oneloop.models.engine import Engine
from oneloop.models.loading import compute_dtype, shard_group_size
from oneloop.models.lora import new_config
from oneloop.models.source import Source, open_source
from oneloop.models.torch_engine import TorchEngine
from oneloop.models.vllm_engine import VllmEngine
from oneloop.records import Example, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.wandb_run import check_wandb
from oneloop.teaching import Teaching

UNIFORM_CHECKS = 200
PREFILL_MICRO_BATCHES = 4  # a pass without gradient holds one layer's activations, not all


@dataclass
class Job:
    """One phase, ready to run."""

    config: Config
    task: Task
    objective: Objective
    chat: ChatFormat
    max_model_len: int
    prompt_limit: int
    samples: bool  # whether it ever needs an engine
    training: bool
    train_examples: Sequence[Example] = ()
    eval_examples: Sequence[Example] = ()
    teaching: Teaching = field(init=False)

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.steps or math.ceil((train.epochs or 1) * len(self.train_examples) / train.prompts_per_step)

    @property
    def reports_loss(self) -> bool:
        is_usual = not self.task.has_rewards or set(self.objective.authors) == {"reference"}
        return is_usual if self.config.eval.loss == "auto" else self.config.eval.loss

    def encode(self, prompt: Prompt, example: Example) -> list[int]:
        try:
            return self.chat.encode_prompt(prompt)
        except UserError as error:
            raise UserError(f"{example.origin or 'An example'}: {error}") from None

    def check_length(self, length: int, example: Example) -> None:
        if not 0 < length <= self.prompt_limit:
            raise UserError(_over_the_limit(example, length, self))


def prepare_run(run: Run) -> tuple[Source, list[Job]]:
    """Later phases start from this model's descendants, which have its tokenizer and limits."""
    source = open_source(run.phases[0].model, run.phases[0].seed)
    # What each phase starts from: how many agents' weights, and whether they are adapters.
    jobs, held, is_adapter = [], source.agents, bool(source.lora and (source.adapter or source.checkpoint))
    for config in run.phases:
        try:
            if held > 1 and config.model.lora and not is_adapter:
                raise UserError("model.lora: adapters share one base, and these agents each have a whole model.")
            _check_agent_count(config, held)
            held, is_adapter = policy_count(config), is_adapter or bool(config.model.lora)
            jobs.append(prepare_job(config, source, is_adapter))
        except UserError as error:
            raise UserError(f"in phase {config.phase}: {error}" if run.has_phases else str(error)) from None
    sampling = [job.config for job in jobs if job.samples]
    if len({(c.rollout.engine, c.rollout.vllm.model_dump_json(), c.train.precision) for c in sampling}) > 1:
        if any(engine_kind(config)[0] == "vllm" for config in sampling):
            raise UserError(
                "phases: they share one vLLM, so rollout.engine, rollout.vllm and train.precision must agree."
            )
    adapters = [config.model.lora for config in run.phases if config.model.lora]
    if len({(adapter.rank, adapter.alpha or 2 * adapter.rank) for adapter in adapters}) > 1:
        raise UserError("phases: each goes on training the adapter before it, so model.lora must agree.")
    return source, jobs


def prepare_job(config: Config, source: Source, lora: bool = False, training: bool = True) -> Job:
    task = plugins.load("task.name", config.task.name, plugins.TASKS)(config.task, config.seed)
    objective = plugins.load("objective.name", config.objective.name, plugins.OBJECTIVES)(config)
    check_wandb(config)
    _check_rollout(config, source, task, objective, lora or bool(source.lora), training)
    evaluates, trains_on_samples = bool(config.eval.every) or not training, "student" in objective.authors
    may_sample = set(objective.authors) != {"reference"} or (task.has_rewards and evaluates)
    chat = ChatFormat(source.tokenizer, config.task, source.stop_ids)
    job = Job(config, task, objective, chat, *_limits(config, source, may_sample), may_sample, training)
    if config.task.chat_template and not chat.templated:
        ranks.say_once(f"note: {source.name} has no chat template, so prompts go in as plain text.")

    task.prepare(config, lambda prompt: len(chat.encode_prompt(prompt)) <= job.prompt_limit)
    if evaluates:
        job.eval_examples = _usable(task.examples("eval")[: config.eval.max_examples], "evaluation", job, source)
    job.samples = trains_on_samples or (task.has_rewards and len(job.eval_examples) > 0)
    if training:
        job.train_examples = _usable(task.examples("train"), "training", job, source)
        if not job.train_examples:
            raise UserError("task: the training set is empty.")
        if config.train.gate and not job.eval_examples:
            raise UserError("train.gate: a gate reads evaluation metrics. Give held-out data, and eval.every above 0.")
        objective.prepare(TaskFacts(job.train_examples, task.has_rewards, task.reward_names))
    objective.tools = job.teaching = Teaching(config, objective, source, chat, lora, training)
    if job.samples:
        engine_kind(config)
    return job


def _check_rollout(
    config: Config, source: Source, task: Task, objective: Objective, lora: bool, training: bool
) -> None:
    rollout, name = config.rollout, config.objective.name
    uses_rewards = {
        f"the objective {name}": objective.needs_rewards,
        "rollout.resample_rounds": rollout.resample_rounds,
        "rollout.overlong_buffer": rollout.overlong_buffer,
        "rollout.handoff=best": rollout.handoff == "best",
        "eval.loss=false": config.eval.loss is False,
    }
    if training and not task.has_rewards and (user := next((key for key, on in uses_rewards.items() if on), None)):
        raise UserError(f"task.rewards: {user} needs at least one reward function.")
    if tuple(objective.authors) != ("student",) and training:
        if rollout.agents * rollout.turns > 1 or rollout.resample_rounds or rollout.handoff == "best":
            raise UserError(
                f"rollout: agents, turns, handoff and resample_rounds work on the student's samples, and {name} "
                "trains on other text. Leave them at their defaults here."
            )
    if rollout.agents > 1 and task.has_rewards and type(task).score_joint is Task.score_joint:
        raise UserError(f"rollout.agents: the task {config.task.name} scores one agent. It would need `score_joint`.")
    if rollout.turns > 1 and (type(task).prompt, type(task).prompts) == (Task.prompt, Task.prompts):
        raise UserError(f"rollout.turns: the task {config.task.name} has one turn. It would need `prompt`.")
    if training and rollout.sharing == ("separate" if lora else "adapters"):
        raise UserError("rollout.sharing: `adapters` needs model.lora, and `separate` needs full weights.")
    if not training:
        _check_agent_count(config, source.agents)


def _check_agent_count(config: Config, held: int) -> None:
    if held not in (1, policy_count(config)):
        raise UserError(
            f"rollout.agents: the start weights are {held} agents', and this needs 1 or {policy_count(config)}. "
            "Make them match, or give model.path one agent's export, such as final/agent_0."
        )


def torch_engine(config: Config) -> TorchEngine:
    return TorchEngine(config.rollout.batch_size, PREFILL_MICRO_BATCHES * config.train.micro_batch_tokens)


def check_ranks(config: Config) -> None:
    sizes = {
        "train.shard_group_size": shard_group_size(config.train),
        "rollout.vllm.tensor_parallel": config.rollout.vllm.tensor_parallel if engine_kind(config)[0] == "vllm" else 1,
    }
    for key, size in sizes.items():
        if ranks.world_size() % size:
            raise UserError(f"{key}: {size} does not divide the {ranks.world_size()} ranks.")


def engine_kind(config: Config) -> tuple[str, str]:
    """The engine's name, and why `auto` did not take vLLM."""
    installed = importlib.util.find_spec("vllm") is not None
    if config.rollout.engine == "vllm" and not installed:
        raise UserError("rollout.engine: vLLM is not installed. `pip install vllm`, or set rollout.engine=torch.")
    if config.rollout.engine != "auto":
        return config.rollout.engine, ""
    if not torch.cuda.is_available():
        return "torch", "no GPU"
    return ("vllm", "") if installed else ("torch", "vLLM is not installed")


def plan_memory(job: Job, source: Source, hardware: memory.Hardware | None = None) -> memory.Plan:
    """For this machine, unless `hardware` describes another, on which `auto` is taken to find vLLM."""
    uses_vllm = job.config.rollout.engine != "torch" if hardware else engine_kind(job.config)[0] == "vllm"
    if job.config.model.lora and not source.lora:  # a later phase adds the adapter
        source = replace(source, lora=new_config(source.skeleton(), job.config.model.lora, source.base))
    return memory.plan(job, source, hardware or memory.this_machine(ranks.world_size()), uses_vllm)


class Engines:
    """Builds each phase's engine. vLLM cannot be torn down within a process, so the phases share one."""

    def __init__(self, source: Source, jobs: Sequence[Job]) -> None:
        self.source, self.jobs = source, [job for job in jobs if job.samples]
        self._vllm: VllmEngine | None = None

    def for_job(self, job: Job) -> Engine:
        config = job.config
        if not job.samples or engine_kind(config)[0] == "torch":
            return torch_engine(config)
        if self._vllm is None:
            plans = [plan_memory(other, self.source) for other in self.jobs]
            for problem in (problem for plan in plans if plan.hardware.is_cuda for problem in plan.problems()):
                ranks.say_once(f"warning: {problem}")
            share = min(plan.vllm_share or 1 for plan in plans)
            length = max(other.max_model_len for other in self.jobs)
            self._vllm = VllmEngine(self.source, config.rollout.vllm, compute_dtype(config.train), length, share)
            self._vllm.sleep()
        return self._vllm


def _limits(config: Config, source: Source, samples: bool) -> tuple[int, int]:
    """The engine's context and the prompt limit."""
    rollout = config.rollout
    length = rollout.max_model_len or rollout.max_prompt_tokens + rollout.max_new_tokens
    if source.max_length and length > source.max_length:
        if rollout.max_model_len:
            ranks.say(f"warning: rollout.max_model_len={length} is clamped to the model's {source.max_length}.")
        length = source.max_length
    room = length - (rollout.max_new_tokens if samples else 1)
    if room < 1:
        raise UserError(
            f"rollout.max_new_tokens: {rollout.max_new_tokens} leaves no room for a prompt in a context of {length} "
            "(rollout.max_model_len, or the model's own limit)."
        )
    return length, min(rollout.max_prompt_tokens, room)


def _usable(examples: Sequence[Example], split: str, job: Job, source: Source) -> Sequence[Example]:
    """Without the examples that lack a needed reference, or that are too long and may be dropped. Collective."""
    if not isinstance(examples, Sequence) or (len(examples) and not isinstance(examples[0], Example)):
        raise UserError(f"task.name: {type(job.task).__name__}.examples must return a list of oneloop.Example.")
    may_drop = job.config.task.overlong_prompts == "drop"
    checked = range(len(examples) if may_drop or not job.task.uniform_prompts else min(len(examples), UNIFORM_CHECKS))
    needs_reference = "reference" in job.objective.authors and (split == "training" or not job.task.has_rewards)
    bare, long = list[int](), list[tuple[int, str]]()
    for number in ranks.share(checked):
        example = examples[number]
        if needs_reference and not (example.completion or "").strip():
            bare.append(number)
            continue
        prompts = (job.task.prompt(example, agent, ()) for agent in range(job.config.rollout.agents))
        if problem := next(filter(None, (_too_long(prompt, example, job, source) for prompt in prompts)), None):
            long.append((number, "" if long else problem))
    bare, long = ranks.concatenate(bare), ranks.concatenate(long)
    if long and not may_drop:
        raise UserError(f"{long[0][1]}\nIn all, {len(long)} {split} examples are too long.")
    if bare and len(bare) == len(examples):
        raise UserError(
            f"task: no {split} example has a completion, which {job.config.objective.name} needs. "
            "task.columns.completion names its column."
        )
    for dropped, reason in ((bare, "have no completion"), (long, "are too long")):
        if dropped:
            ranks.say(f"note: dropped {len(dropped)} of {len(examples)} {split} examples that {reason}.")
    gone = {*bare, *(number for number, _ in long)}
    return [example for number, example in enumerate(examples) if number not in gone] if gone else examples


def _too_long(prompt: Prompt, example: Example, job: Job, source: Source) -> str | None:
    try:
        text = job.chat.render(prompt)
    except UserError as error:
        raise UserError(f"{example.origin or 'An example'}: {error}") from None
    reference = (example.completion or "") if "reference" in job.objective.authors else ""
    window = source.max_length or math.inf
    # A token covers at least a byte, so most examples need no tokenizing. 8 allows for added special tokens.
    size = len(text.encode(errors="replace")) + 8
    if size <= job.prompt_limit and size + len(reference.encode(errors="replace")) <= window:
        return None
    length = len(job.chat.encode_prompt(prompt))
    if length > job.prompt_limit:
        return _over_the_limit(example, length, job)
    if reference and (total := length + len(job.chat.encode_completion(reference))) > window:
        return (
            f"{example.origin or 'An example'}: prompt and completion have {total} tokens, and the model takes "
            f"{window}. Set task.overlong_prompts=drop."
        )
    return None


def _over_the_limit(example: Example, length: int, job: Job) -> str:
    is_own = job.prompt_limit == job.config.rollout.max_prompt_tokens
    way_out = (
        "Raise rollout.max_prompt_tokens" if is_own else "Raise rollout.max_model_len, lower rollout.max_new_tokens"
    )
    return (
        f"{example.origin or 'An example'}: the prompt has {length} tokens, and the limit is {job.prompt_limit}. "
        f"{way_out}, or set task.overlong_prompts=drop."
    )
