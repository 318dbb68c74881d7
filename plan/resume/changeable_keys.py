"""The config keys that a run may change when it resumes."""

import fnmatch
import re

from oneloop.runtime.task_names import key_outside_mix

# A resume may change these keys. They say how long, how fast or how visibly a run trains, and how it handles a failure.
MAY_CHANGE = (
    "output_dir",
    "model.base",
    "callbacks*",
    "log.*",
    "checkpoint.*",
    "eval.every",
    "train.lr",
    "train.steps",
    "train.epochs",
    "train.gate*",
    "train.sharding",
    "train.compile",
    "train.cuda_graph",
    "train.micro_batch_tokens",
    "train.logit_chunk_tokens",
    "train.share_prefix",
    "train.activation_checkpointing",
    "train.attention",
    "train.shard_group_size",
    "rollout.engine",
    "rollout.batch_size",
    "rollout.lock_step",
    "rollout.max_logprob_gap",
    "rollout.vllm.*",
    *(f"task.rewards.NAME.{key}" for key in ("retries", "retry_seconds", "on_error", "max_failed_share", "isolated")),
    "task.rewards.NAME.model.batch_tokens",
    "task.agent.max_failed_share",
    "rollout.tool_timeout_seconds",
    "rollout.tool_concurrency",
    "eval.accuracy_reward",
    "eval.pass_at",
    "eval.max_unmeasured_share",
)
# It may also change a key at any depth, as in a reward's `args`, whose whole name matches. `timeout_penalty` does not.
MAY_CHANGE_ANYWHERE = re.compile(
    r"((request|read|connect|http|client|api|tool)_)?timeout(_(seconds|secs?|s|ms))?|(max_)?concurrency|"
    r"(\w+_)?url"  # A grader may come back at another address.
)


def may_change(key: str) -> bool:
    """Whether a run that has trained may resume with another value for this dotted config key."""
    key = re.sub(r"^task\.rewards\.[^.]+", "task.rewards.NAME", key_outside_mix(key))
    is_listed = any(fnmatch.fnmatch(key, pattern) for pattern in MAY_CHANGE)
    return is_listed or MAY_CHANGE_ANYWHERE.fullmatch(key.rpartition(".")[2]) is not None
