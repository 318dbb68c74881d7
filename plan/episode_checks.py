"""Settings that do not go with episodes, or with training on all turns."""

from oneloop.data.task import Task
from oneloop.data.toolbox import Toolbox
from oneloop.losses.objective import Objective
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config, RolloutConfig

OF_TOOLS = ("tool_timeout_seconds", "tool_concurrency", "max_tool_result_tokens")


def writes_prompts(task: Task) -> bool:
    return (type(task).prompt, type(task).prompts) != (Task.prompt, Task.prompts)


def check_episodes(config: Config, task: Task, objective: Objective, toolbox: Toolbox | None, training: bool) -> None:
    rollout, name = config.rollout, config.objective.name
    has_references = "reference" in objective.authors or objective.needs_references
    if config.task.train_turns == "all" and training and not has_references:
        ranks.print0_once(f"warning: task.train_turns has no effect, since {name} trains on no reference.")
    if rollout.has_episodes and rollout.agents > 1:
        raise UserError("rollout.agents: an episode without a handoff, as with tools, has one agent.")
    if rollout.has_episodes and training and "teacher" in objective.authors:
        raise UserError("objective.seq_kd: only the student plays episodes. The teacher cannot write them.")
    if not toolbox:
        for key in (key for key in OF_TOOLS if getattr(rollout, key) != RolloutConfig.model_fields[key].default):
            ranks.print0_once(f"warning: rollout.{key} has no effect, since the task has no tools.")
        return
    if not rollout.has_episodes:
        raise UserError("rollout.handoff: with tools, each sample is an episode of its own. Remove the key.")
    if rollout.stop_reward is not None:
        raise UserError("rollout.stop_reward: with tools, there is no reward before an episode has ended. Remove it.")
    if toolbox.has_tools and rollout.turns == 1:
        ranks.print0_once("warning: rollout.turns is 1, and the calls of an episode's last turn are not run.")
    if writes_prompts(task):
        ranks.print0_once(
            f"note: with tools, {type(task).__name__} writes only the first prompt, and scores at the end."
        )
    for clash in set(toolbox.reward_names).intersection(task.reward_names):
        raise UserError(f"task.rewards.{clash}: the environment's own reward has that name. Choose another.")
