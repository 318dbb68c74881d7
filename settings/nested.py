"""Merges and flattens nested settings, as a YAML file holds them before they are validated."""

from typing import Any

from oneloop.runtime.errors import UserError, did_you_mean
from oneloop.settings.validate import PLUGIN_SECTIONS, section_name

Settings = dict[str, Any]  # nested, as in a YAML file, and not yet validated


def flatten(settings: Settings, prefix: str = "") -> Settings:
    """Return nested settings as one dict with dotted keys. Lists and empty dicts stay as values."""
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def by_dotted_key(settings: dict[str, Any]) -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys. A list of dicts is flattened too, as `key.0.file`."""
    flat: dict[str, Any] = {}
    for key, value in flatten(settings).items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            numbered = {str(number): item for number, item in enumerate(value)}
            flat |= by_dotted_key({key: numbered})
        else:
            flat[key] = value
    return flat


def merge(earlier: Settings, later: Settings) -> Settings:
    """Merge two sets of nested settings key by key, so that `later` wins.

    If `later` names another task or objective, also within a mix, the earlier keys of that section are dropped. If it
    sets `train.steps` or `train.epochs`, the earlier values of both are dropped. Removing a task that an earlier mix
    lacks raises a UserError.
    """
    earlier = dict(earlier)
    for section in PLUGIN_SECTIONS:
        if _names_another_plugin(section, earlier.get(section), later.get(section)):
            del earlier[section]
    old_tasks = _tasks_of_mix(earlier)
    if old_tasks and section_name("task", earlier["task"]) == "mix":
        new_tasks = _tasks_of_mix(later)
        for name, settings in new_tasks.items():
            if settings is None and name not in old_tasks and later["task"].get("name") is None:
                raise UserError(f"task.tasks.{name}: there is no such task to remove. {did_you_mean(name, old_tasks)}")
        kept: Settings = {
            name: {} if _names_another_plugin("task", settings, new_tasks.get(name)) else settings
            for name, settings in old_tasks.items()
        }
        earlier["task"] = earlier["task"] | {"tasks": kept}
    if "task" in earlier:
        earlier["task"] = _with_agents_spelled_out(earlier["task"], later.get("task"))
    old_train = earlier.get("train")
    new_train = later.get("train")
    if isinstance(old_train, dict) and isinstance(new_train, dict):
        if new_train.get("steps") or new_train.get("epochs"):
            earlier["train"] = {key: value for key, value in old_train.items() if key not in ("steps", "epochs")}
    return overlay(earlier, later)


def _with_agents_spelled_out(old: Any, new: Any) -> Any:
    """Return the old `task` section, with `{function: NAME}` for an `agent: NAME` to which the new one adds keys."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old
    spelled_out = dict(old)
    if isinstance(old.get("agent"), str) and isinstance(new.get("agent"), dict) and "command" not in new["agent"]:
        spelled_out["agent"] = {"function": old["agent"]}
    if isinstance(old.get("tasks"), dict) and isinstance(new.get("tasks"), dict):
        spelled_out["tasks"] = {
            name: _with_agents_spelled_out(task, new["tasks"].get(name)) for name, task in old["tasks"].items()
        }
    return spelled_out


def _tasks_of_mix(settings: Settings) -> Settings:
    """Return the mapping at the key `task.tasks`, or {} if there is none."""
    task = settings.get("task")
    tasks = task.get("tasks") if isinstance(task, dict) else None
    return tasks if isinstance(tasks, dict) else {}


def _names_another_plugin(section: str, old: Any, new: Any) -> bool:
    """Whether the new settings of the `task` or `objective` section have another `name` than the old ones."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    old_name = section_name(section, old)
    return bool(old_name) and "name" in new and section_name(section, new) != old_name


def overlay(earlier: Any, later: Any) -> Any:
    """Return `later` merged into `earlier` at every depth of nested dicts. Any other value replaces the earlier one.

    A dict whose keys are all indices of an earlier list, such as {"0": ...}, changes just those items of the list.
    """
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: overlay(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, dict) and later:
        # Numbers as keys change single items of a list, as in task.tools.0.args.token=VALUE.
        items = {str(number): item for number, item in enumerate(earlier)}
        if later.keys() <= items.keys():
            return list(overlay(items, later).values())
    return later
