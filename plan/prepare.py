"""All that can be built and checked before any weights load."""

import functools
from collections.abc import Sequence

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.control_tokens import TooLong
from oneloop.data.chat.tool_calls import CallReader
from oneloop.data.prompts import PromptsTask
from oneloop.data.task import Task
from oneloop.data.teacher_inputs import TeacherInputBuilder
from oneloop.data.toolbox import Toolbox
from oneloop.engines.engine import engine_kind
from oneloop.losses.objective import Objective, TaskFacts
from oneloop.losses.options import TeacherConfig
from oneloop.models import routing
from oneloop.models.hf.model_spec import ModelSpec, has_tower
from oneloop.models.loading import shard_group_size
from oneloop.models.lora import check_targets, new_config
from oneloop.plan import image_checks
from oneloop.plan.episode_checks import check_episodes, writes_prompts
from oneloop.plan.overlap import warn_of_shared_prompts
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume.start import start_model
from oneloop.plan.screening import check_for_teacher, usable, usable_sets
from oneloop.plan.unused_keys import check_keys
from oneloop.records import ON_REQUEST, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, located, nearest
from oneloop.runtime.logs.wandb_run import check_wandb
from oneloop.settings import plugins
from oneloop.settings.load import Run
from oneloop.settings.own_code import is_own, names_in
from oneloop.settings.schema import MAX_EVALUATED, MAX_SAMPLES, Config, LoraConfig
from oneloop.update import optimizer


def prepare_run(run: Run, dry_run: bool = False) -> list[PhaseSpec]:
    """For a `dry_run`, the model and a teacher may lack their weights and their tokenizer."""
    model = start_model(run.phases[0], dry_run=dry_run)
    # What each phase starts from: how many agents' weights, and whether they are adapters.
    specs, held, is_adapter = [], model.agents, bool(model.lora and (model.adapter or model.checkpoint))
    for config in run.phases:
        try:
            if held > 1 and config.model.lora and not is_adapter:
                raise UserError("model.lora: adapters share one base, and these agents each have a whole model.")
            _check_agent_count(config, held)
            held, is_adapter = config.rollout.policies, is_adapter or bool(config.model.lora)
            specs.append(prepare_phase(config, model, is_adapter))
        except UserError as error:
            raise UserError(f"in phase {config.phase}: {error}" if run.has_phases else str(error)) from None
    sampling = [spec.config for spec in specs if spec.samples]
    if len({(c.rollout.engine, c.rollout.vllm.model_dump_json(), c.train.precision) for c in sampling}) > 1:
        if any(engine_kind(config)[0] == "vllm" for config in sampling):
            raise UserError(
                "phases: they share one vLLM, so rollout.engine, rollout.vllm and train.precision must agree."
            )
    _name_unread_columns(specs)
    image_checks.check_phases(specs)
    if ranks.is_rank0():
        warn_of_shared_prompts(specs)
    adapters = [config.model.lora for config in run.phases if config.model.lora]
    if len({(adapter.rank, adapter.alpha or 2 * adapter.rank) for adapter in adapters}) > 1:
        raise UserError("phases: each goes on training the adapter before it, so model.lora must agree.")
    if adapters[1:]:
        _check_later_targets(adapters, model)
    return specs


def _check_later_targets(adapters: Sequence[LoraConfig], model: ModelSpec) -> None:
    """Now, and not when a later phase opens the adapter of the one before it."""
    first, *later = adapters
    kinds = model.adapted_kinds or first.targets
    if not kinds and any(adapter.targets for adapter in later):
        kinds = [name.rpartition(".")[2] for name in new_config(model.skeleton(), first, model.base).target_modules]
    for adapter in later:
        check_targets(adapter, set(kinds or ()), "the adapter of an earlier phase")


def prepare_phase(config: Config, model: ModelSpec, lora: bool = False, training: bool = True) -> PhaseSpec:
    task_class = plugins.load("task.name", config.task.name, plugins.TASKS)
    reads_images = issubclass(task_class, PromptsTask) and has_tower(model)
    task = (task_class.reading_images() if reads_images else task_class)(config.task, config.seed)
    objective = plugins.load("objective.name", config.objective.name, plugins.OBJECTIVES)(config)
    if config.log.wandb:
        check_wandb()
    toolbox = Toolbox(config.task) if config.task.plays_with_tools else None
    own_rewards = toolbox.reward_names if toolbox else []
    has_rewards = task.has_rewards or bool(own_rewards)
    check_episodes(config, task, objective, toolbox, training)
    _check_rollout(config, model, task, has_rewards, objective, lora or bool(model.lora), training)
    evaluates = bool(config.eval.every) or not training
    may_sample = set(objective.authors) != {"reference"} or (has_rewards and evaluates)
    chat = ChatFormat(model.tokenizer, config.task, model.stop_ids, toolbox.tools if toolbox else None)
    spec = PhaseSpec(config, model, task, objective, chat, *length_limits(config, model, may_sample), toolbox)
    if config.task.chat_template and not chat.templated:
        ranks.print0_once(f"note: {model.name} has no chat template, so prompts go in as plain text.")

    task.prepare(config, lambda prompt: _fits(prompt, spec))
    held_out = task.examples("eval") if evaluates or reads_images else ()  # a resume compares all files' images
    train, held_out = image_checks.with_images(spec, task.examples("train") if training else (), held_out)
    if toolbox and toolbox.has_tools and may_sample and not model.lacks_tokenizer:
        with located(f"task.{'tools' if toolbox.functions else 'environment'}"):
            spec.calls = CallReader(spec.chat)
    if evaluates:
        spec.eval_sets = usable_sets(held_out, spec)
    if training:
        spec.train_examples = usable(train, "training", spec)
        if not spec.train_examples:
            raise UserError("task: the training set is empty.")
        if config.train.gate and not spec.eval_sets:
            raise UserError("train.gate: a gate reads evaluation metrics. Give held-out data, and eval.every above 0.")
        objective.prepare(TaskFacts(spec.train_examples, has_rewards, [*task.reward_names, *own_rewards]))
        if options := objective.distill_options:
            kind = _teacher_kind(options.teacher, objective.context_kind, lora)
            chat_for = functools.partial(image_checks.for_teacher, spec) if spec.images else None
            spec.teacher = TeacherInputBuilder(kind, options, config, model, spec.chat, chat_for)
            if options.teacher.path and not spec.lacks_a_tokenizer:
                check_for_teacher(spec, spec.teacher.chat, spec.teacher.model)
        _check_token_inputs(spec)
        check_keys(objective)
        optimizer.check(config.train)
        if config.train.router_aux_loss_coef and (obstacle := routing.obstacle(model.skeleton())):
            raise UserError(f"train.router_aux_loss_coef: {model.name} {obstacle}. Set it to 0.")
    if spec.samples:
        engine_kind(config)
    _check_sample_counts(spec, training)
    return spec


def _check_token_inputs(spec: PhaseSpec) -> None:
    objective, name = spec.objective, type(spec.objective).__name__
    for wrong in set(objective.token_inputs) - {*ON_REQUEST}:
        raise UserError(f"{name}.token_inputs: there is no '{wrong}' to request. {nearest(wrong, ON_REQUEST)}")
    if spec.teacher and spec.teacher.aligner:
        if "teacher_logp" in objective.requested_inputs or is_own(type(objective), "divergence"):
            raise UserError(
                f"objective.teacher.path: {name} compares the teacher's probabilities token by token, so it needs "
                "a teacher with the student's tokenizer."
            )


def _check_sample_counts(spec: PhaseSpec, training: bool) -> None:
    config, rollout = spec.config, spec.config.rollout
    if training and set(spec.objective.authors) != {"reference"}:
        group = rollout.group_size**rollout.agents if rollout.joint == "cross" else rollout.group_size * rollout.agents
        if config.train.prompts_per_step * group > MAX_SAMPLES:
            raise UserError(
                f"rollout.group_size: a step may have {MAX_SAMPLES:,} samples or joint actions. "
                "Lower it, or train.prompts_per_step."
            )
    if spec.has_rewards and sum(map(len, spec.eval_sets.values())) * config.eval.samples > MAX_EVALUATED:
        raise UserError(
            f"eval.samples: an evaluation may have {MAX_EVALUATED:,} samples. Lower it, or set eval.max_examples."
        )


def _fits(prompt: Prompt, spec: PhaseSpec) -> bool:
    if spec.model.lacks_tokenizer:
        return True
    try:
        return len(spec.chat.encode_prompt(prompt)) <= spec.prompt_limit
    except TooLong:
        return False


def _name_unread_columns(specs: Sequence[PhaseSpec]) -> None:
    """A column that one phase reads has its use."""
    unread: dict[str, dict[str, None]] = {}
    for spec in specs:
        if isinstance(spec.task, PromptsTask):
            kind, read = spec.objective.context_kind, set[str]()
            read |= names_in(type(spec.objective))
            if spec.trains_on_references or kind == "reference":
                read.add("completion")
            for own in spec.toolbox.environments.values() if spec.toolbox else ():
                read |= {own.ignored or "", *own.reads(spec.task.columns)}
            if kind == "column":
                read.add(spec.objective.config.context_column)
            for file, names in spec.task.unread_columns(read).items():
                unread[file] = {name: None for name in unread.get(file, names) if name in names}
            trains_last = "reference" in spec.objective.authors and not spec.trains_all_turns
            if trains_last and (count := spec.task.count_untrained_turns()):
                ranks.print0_once(
                    f"note: {count} training examples give an earlier turn a weight of 1. Only the last turn "
                    "whose weight is not 0 is trained on, unless task.train_turns is `all`."
                )
    for file, names_left in unread.items():
        if names_left:
            ranks.print0_once(
                f"note: {file}: these columns reach neither the prompt, the target nor a reward: "
                f"{', '.join(names_left):.500}. task.columns renames columns."
            )


def _teacher_kind(teacher: TeacherConfig, context_kind: str, lora: bool) -> str:
    if teacher.kind == "frozen_base" and not lora:
        raise UserError(
            "objective.teacher.kind: `frozen_base` is the model with its adapter off, so it needs model.lora. "
            "With full weights, `ema` with update_rate 0 keeps the start weights."
        )
    return teacher.kind or ("model" if teacher.path else "frozen_base" if lora and context_kind == "goals" else "ema")


def _check_rollout(
    config: Config, model: ModelSpec, task: Task, has_rewards: bool, objective: Objective, lora: bool, training: bool
) -> None:
    rollout, name = config.rollout, config.objective.name
    uses_rewards = {
        f"the objective {name}": objective.needs_rewards,
        "rollout.resample_rounds": rollout.resample_rounds,
        "rollout.overlong_buffer": rollout.overlong_buffer,
        "rollout.handoff=best": rollout.handoff == "best",
        "eval.loss=false": config.eval.loss is False,
    }
    if training and not has_rewards and (user := next((key for key, on in uses_rewards.items() if on), None)):
        raise UserError(f"task.rewards: {user} needs at least one reward function.")
    if tuple(objective.authors) != ("student",) and training:
        has_turns = rollout.turns > 1 and not rollout.has_episodes
        if rollout.agents > 1 or has_turns or rollout.resample_rounds or rollout.handoff == "best":
            raise UserError(
                f"rollout: agents, turns, handoff and resample_rounds work on the student's samples, and {name} "
                "trains on other text. Leave them at their defaults here."
            )
    if rollout.agents > 1 and task.has_rewards and type(task).score_joint is Task.score_joint:
        raise UserError(f"rollout.agents: the task {config.task.name} scores one agent. It would need `score_joint`.")
    if rollout.turns > 1 and not (config.task.plays_with_tools or writes_prompts(task)):
        raise UserError(f"rollout.turns: the task {config.task.name} has one turn. It would need `prompt`, or tools.")
    if training and rollout.sharing == ("separate" if lora else "adapters"):
        raise UserError("rollout.sharing: `adapters` needs model.lora, and `separate` needs full weights.")
    if not training:
        _check_agent_count(config, model.agents)


def _check_agent_count(config: Config, held: int) -> None:
    if held not in (1, config.rollout.policies):
        raise UserError(
            f"rollout.agents: the start weights are {held} agents', and this needs 1 or {config.rollout.policies}. "
            "Make them match, or give model.path one agent's export, such as final/agent_0."
        )


def check_ranks(config: Config, planned: int | None = None, planned_by: str = "") -> None:
    """For the ranks of this run, or for a number that the key or flag `planned_by` gives."""
    count = planned or ranks.world_size()
    uses_vllm = config.rollout.engine != "torch" if planned_by == "--gpus" else engine_kind(config)[0] == "vllm"
    sizes = {
        "train.shard_group_size": config.train.shard_group_size if planned else shard_group_size(config.train),
        "rollout.vllm.tensor_parallel": config.rollout.vllm.tensor_parallel if uses_vllm else 1,
    }
    for key, size in sizes.items():
        if isinstance(size, int) and count % size:
            whole = f"{planned_by}, which is {count}" if planned else f"the {count} ranks"
            raise UserError(f"{key}: {size} does not divide {whole}.")


def length_limits(config: Config, model: ModelSpec, samples: bool) -> tuple[int, int]:
    """The engine's context and the prompt limit."""
    rollout = config.rollout
    turns = rollout.turns if rollout.has_episodes and samples else 1
    length = rollout.max_model_len or turns * (rollout.max_prompt_tokens + rollout.max_new_tokens)
    if model.max_length and length > model.max_length:
        if rollout.max_model_len:
            ranks.print0_once(
                f"warning: rollout.max_model_len={length} is clamped to the model's {model.max_length}. "
                + model.about_max_length
            )
        length = model.max_length
    room = length - (rollout.max_new_tokens if samples else 1)
    if room < 1:
        raise UserError(
            f"rollout.max_new_tokens: {rollout.max_new_tokens} leaves no room for a prompt in a context of {length} "
            "(rollout.max_model_len, or the model's own limit)."
            + (f" {model.about_max_length}" if length == model.max_length else "")
        )
    return length, min(rollout.max_prompt_tokens, room)
