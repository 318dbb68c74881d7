"""Build each phase's `PhaseSpec`, and so find every mistake in config and data before any weights load."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.control_tokens import TextTooLong
from oneloop.data.chat.tool_calls import ToolCallParser
from oneloop.data.task import Task
from oneloop.data.teacher_inputs import TeacherInputBuilder
from oneloop.data.toolbox import Toolbox
from oneloop.engines.engine import engine_kind
from oneloop.losses.objective import TaskFacts
from oneloop.losses.options import TeacherConfig
from oneloop.models.hf.model_spec import ModelSpec, has_vision_tower
from oneloop.models.loading import shard_group_size
from oneloop.plan import config_checks, image_checks
from oneloop.plan.overlap import warn_of_shared_prompts
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume.start import start_model
from oneloop.plan.screening import check_for_teacher, usable_eval_sets, usable_examples
from oneloop.plan.unused_keys import warn_of_unused_keys
from oneloop.records import Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, prefix_errors_with
from oneloop.runtime.logs.wandb_run import check_wandb
from oneloop.settings import plugins
from oneloop.settings.load import Run
from oneloop.settings.schema import Config


def prepare_run(run: Run, dry_run: bool = False) -> list[PhaseSpec]:
    """Load and check the config and data of each training phase, and return their specs. No weights are loaded.

    Raises `UserError` for a mistake in a phase or a conflict between phases. Prints warnings, as of unused data columns
    and of held-out prompts that are also trained on. In a `dry_run`, models need no weights or tokenizer on disk. All
    ranks must call this.
    """
    model = start_model(run.phases[0], dry_run=dry_run)
    # These two describe the weights that the next phase starts from.
    agent_count = model.agents
    has_adapter = bool(model.lora and (model.adapter or model.checkpoint))
    specs = []
    for config in run.phases:
        try:
            if agent_count > 1 and config.model.lora and not has_adapter:
                raise UserError("model.lora: adapters share one base, and these agents each have a whole model.")
            config_checks.check_agent_count(config, agent_count)
            agent_count = config.rollout.policies
            has_adapter = has_adapter or bool(config.model.lora)
            specs.append(prepare_phase(config, model, has_adapter))
        except UserError as error:
            raise UserError(f"in phase {config.phase}: {error}" if run.has_phases else str(error)) from None

    config_checks.check_phases_can_share_vllm(specs)
    for spec in specs:
        _note_untrained_weighted_turns(spec)
    _note_unread_columns(specs)
    image_checks.check_image_settings_agree(specs)
    if ranks.is_rank0():
        warn_of_shared_prompts(specs)
    config_checks.check_phases_can_share_adapter(run.phases, model)
    return specs


def prepare_phase(config: Config, model: ModelSpec, lora: bool = False, training: bool = True) -> PhaseSpec:
    """Build one training phase's task and objective, load and check its examples, and return all that as its spec.

    Unusable examples may be dropped, a mistake raises `UserError`, and config keys without effect get a warning. `lora`
    says whether the phase trains an adapter. With `training=False`, only evaluation is prepared. All ranks must call
    this.
    """
    task = _build_task(config, model)
    objective = plugins.load("objective.name", config.objective.name, plugins.OBJECTIVES)(config)
    if config.log.wandb:
        check_wandb()
    toolbox = Toolbox(config.task) if config.task.plays_with_tools else None
    environment_rewards = toolbox.reward_names if toolbox else []
    has_rewards = task.has_rewards or bool(environment_rewards)
    config_checks.check_episodes(config, task, objective, toolbox, training)
    if training:
        config_checks.check_rollout_suits_objective(config, objective, has_rewards)
    config_checks.check_rollout_suits_task(config, task)
    if training:
        config_checks.check_sharing(config, lora or bool(model.lora))
    else:
        config_checks.check_agent_count(config, model.agents)

    evaluates = bool(config.eval.every) or not training
    may_sample = not objective.trains_only_on_references or (has_rewards and evaluates)
    chat = ChatFormat(model.tokenizer, config.task, model.stop_ids, toolbox.tools if toolbox else None)
    max_model_len, prompt_limit = length_limits(config, model, may_sample)
    spec = PhaseSpec(config, model, task, objective, chat, max_model_len, prompt_limit, toolbox)
    if config.task.chat_template and not chat.uses_chat_template:
        ranks.print0_once(f"note: {model.name} has no chat template, so prompts go in as plain text.")

    # The task may call this at any later time. It then gets the newest spec, whose chat format knows the images.
    task.prepare(config, lambda prompt: _fits_prompt_limit(prompt, spec))
    # A resume compares the images of all data files, also if nothing is evaluated.
    held_out = task.examples("eval") if evaluates or task.loads_images_from_files else ()
    train_examples = task.examples("train") if training else ()
    spec, train_examples, held_out = image_checks.prepare_images(spec, train_examples, held_out)
    if toolbox and toolbox.has_tools and may_sample and not model.lacks_tokenizer:
        with prefix_errors_with("task.tools" if toolbox.functions else "task.environment"):
            spec = replace(spec, call_parser=ToolCallParser(spec.chat))
    if evaluates:
        spec = replace(spec, eval_sets=usable_eval_sets(held_out, spec))
    if training:
        spec = replace(spec, train_examples=usable_examples(train_examples, "training", spec))
        config_checks.check_has_examples(spec)
        objective.prepare(TaskFacts(spec.train_examples, has_rewards, [*task.reward_names, *environment_rewards]))
        spec = replace(spec, teacher=_build_teacher_inputs(spec, lora))
        config_checks.check_update(spec)

    warn_of_unused_keys(spec, training)
    if spec.needs_engine:
        engine_kind(config)  # It raises if the config asks for an engine that is not installed.
    config_checks.check_sample_counts(spec, training)
    return spec


def _build_task(config: Config, model: ModelSpec) -> Task:
    """Import and construct the task that the config names, in its variant with images if the model can see them."""
    task_class = plugins.load("task.name", config.task.name, plugins.TASKS)
    if has_vision_tower(model):
        task_class = task_class.for_vision_model()
    return task_class(config.task, config.seed)


def _build_teacher_inputs(spec: PhaseSpec, lora: bool) -> TeacherInputBuilder | None:
    """Return the object that builds a distillation teacher's input ids, or None if the objective has no teacher.

    For a separate teacher model, it also checks the training prompts against that model's chat template, so all ranks
    must call this. `lora` says whether the student trains an adapter.
    """
    options = spec.objective.distill_options
    if not options:
        return None
    kind = _teacher_kind(options.teacher, spec.objective.context_kind, lora)
    image_chat_for = functools.partial(image_checks.teacher_image_chat, spec) if spec.images else None
    teacher = TeacherInputBuilder(kind, options, spec.config, spec.model, spec.chat, image_chat_for)
    if options.teacher.path and not (spec.model.lacks_tokenizer or teacher.model.lacks_tokenizer):
        check_for_teacher(spec, teacher.chat, teacher.model)
    return teacher


def _teacher_kind(teacher: TeacherConfig, context_kind: str, lora: bool) -> str:
    """Return which teacher distillation uses: `teacher.kind` if it is set, or else a default.

    The default is "model" (a separate model) if `teacher.path` is set. It is "frozen_base" (the student with its
    adapter off) with LoRA if `context_kind`, the extra text that the teacher is shown, is "goals". Otherwise it is
    "ema". Asking for "frozen_base" without LoRA raises `UserError`.
    """
    if teacher.kind == "frozen_base" and not lora:
        raise UserError(
            "objective.teacher.kind: `frozen_base` is the model with its adapter off, so it needs model.lora. "
            "With full weights, `ema` with update_rate 0 keeps the start weights."
        )
    if teacher.kind:
        return teacher.kind
    if teacher.path:
        return "model"
    return "frozen_base" if lora and context_kind == "goals" else "ema"


def _fits_prompt_limit(prompt: Prompt, spec: PhaseSpec) -> bool:
    """Whether the tokenized prompt has at most `spec.prompt_limit` tokens. It is true if there is no tokenizer."""
    if spec.model.lacks_tokenizer:
        return True
    try:
        return len(spec.chat.encode_prompt(prompt)) <= spec.prompt_limit
    except TextTooLong:
        return False


def _note_untrained_weighted_turns(spec: PhaseSpec) -> None:
    """Print a note if examples give an earlier assistant turn a weight of 1, while SFT trains only on the last turn."""
    if "reference" in spec.objective.authors and spec.config.task.train_turns == "last":
        count = spec.task.count_weighted_earlier_turns()
        if count:
            ranks.print0_once(
                f"note: {count} training examples give an earlier turn a weight of 1. Only the last turn "
                "whose weight is not 0 is trained on, unless task.train_turns is `all`."
            )


def _note_unread_columns(specs: Sequence[PhaseSpec]) -> None:
    """Print a note for each data file that lists the columns which no training phase is known to use."""
    unread_by_file: dict[str, list[str]] = {}
    for spec in specs:
        for file, columns in spec.task.unread_columns(_columns_read_outside_the_task(spec)).items():
            unread_by_file[file] = [column for column in unread_by_file.get(file, columns) if column in columns]
    for file, columns in unread_by_file.items():
        if columns:
            ranks.print0_once(
                f"note: {file}: these columns reach neither the prompt nor the target, and no function names them as a "
                f"parameter: {', '.join(columns):.500}. A function with **kwargs still gets them. "
                "task.columns renames columns."
            )


def _columns_read_outside_the_task(spec: PhaseSpec) -> set[str]:
    """Return the names of the dataset columns that the objective or a tool environment reads."""
    columns = set()
    if spec.trains_on_references or spec.objective.context_kind == "reference":
        columns.add("completion")
    if spec.objective.context_kind == "column":
        columns.add(spec.objective.config.context_column)
    if spec.toolbox:
        columns |= spec.toolbox.named_columns
    return columns


def check_ranks(config: Config, planned: int | None = None, planned_by: str = "") -> None:
    """Raise `UserError` if the FSDP shard group size or vLLM's tensor-parallel size does not divide the world size.

    `planned` is a world size to check in place of this process's. `planned_by` is the flag or key that gave it, for the
    message. If that is "--gpus", `rollout.engine: auto` is taken to mean vLLM.
    """
    count = planned or ranks.world_size()
    # On the GPUs that a dry run plans for, the engine `auto` means vLLM.
    uses_vllm = config.rollout.engine != "torch" if planned_by == "--gpus" else engine_kind(config).name == "vllm"
    sizes = {
        "train.shard_group_size": config.train.shard_group_size if planned else shard_group_size(config.train),
        "rollout.vllm.tensor_parallel": config.rollout.vllm.tensor_parallel if uses_vllm else 1,
    }
    for key, size in sizes.items():
        if isinstance(size, int) and count % size:
            total = f"{planned_by}, which is {count}" if planned else f"the {count} ranks"
            raise UserError(f"{key}: {size} does not divide {total}.")


def length_limits(config: Config, model: ModelSpec, generates: bool) -> tuple[int, int]:
    """Return the context length and the longest allowed prompt, both in tokens.

    The context is clamped to the model's own, with a warning if `rollout.max_model_len` asked for more. With
    `generates`, the prompt must leave room for `max_new_tokens`. Raises `UserError` if no prompt fits.
    """
    rollout = config.rollout
    turns = rollout.turns if rollout.has_episodes and generates else 1
    context = rollout.max_model_len or turns * (rollout.max_prompt_tokens + rollout.max_new_tokens)
    if model.max_length and context > model.max_length:
        if rollout.max_model_len:
            ranks.print0_once(
                f"warning: rollout.max_model_len={context} is clamped to the model's {model.max_length}. "
                + model.max_length_explanation
            )
        context = model.max_length
    room_for_prompt = context - (rollout.max_new_tokens if generates else 1)
    if room_for_prompt < 1:
        message = (
            f"rollout.max_new_tokens: {rollout.max_new_tokens} leaves no room for a prompt in a context of {context} "
            "(rollout.max_model_len, or the model's own limit)."
        )
        raise UserError(f"{message} {model.max_length_explanation}" if context == model.max_length else message)
    return context, min(rollout.max_prompt_tokens, room_for_prompt)
