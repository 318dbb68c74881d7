"""The real endpoint on a real tokenizer and template, with an engine that writes given texts."""

from array import array
from dataclasses import replace

from oneloop.engines.engine import Completion, Stream
from oneloop.plan.outside_agent import OutsideAgent
from oneloop.records import Example, ExampleState, TrainerState
from oneloop.rollout import training_sampling
from oneloop.runtime.logs.metrics import Stopwatch
from oneloop.turns.endpoint.agent_turns import AgentTurns

NEVER = object()  # The engine never finishes this reply.


class Script(Stream):
    """Each request gets the next text. Its characters are tokenized one by one, as no tokenizer would do it."""

    def __init__(self, chat, texts):
        self.chat, self.texts = chat, iter(texts)
        self.requests, self.keys, self.completions, self.paused = [], [], [], []

    def __call__(self, requests):
        finished = {}
        for key, request in requests.items():
            self.requests.append(request)
            self.keys.append(key)
            text = next(self.texts, "Fine.")
            if text is NEVER:
                continue
            ids = [token for character in text for token in self.chat.tokenizer.encode(character)] + [self.chat.end_id]
            kept = ids[: request.max_new_tokens]
            self.completions.append(kept)
            finished[key] = Completion(array("i", kept), array("f", [-1.0] * len(kept)), len(kept) < len(ids))
        return finished

    def pause(self, keys):
        self.paused += keys
        return {}


def play(spec, agent, *texts):
    """Returns the episode's sample and the engine. An assertion that fails in the agent is raised here."""
    errors = []

    def run(row, base_url, api_key, model):
        try:
            agent(base_url, api_key)
        except BaseException as error:
            errors.append(error)

    outside_agent = OutsideAgent(spec.config.task.agent, spec.task)
    outside_agent.function = run
    spec = replace(spec, outside_agent=outside_agent)
    script = Script(spec.chat, texts)
    with AgentTurns(spec, None, training_sampling(spec), Stopwatch(), batch_size=64) as turns:
        (sample,) = turns.play([ExampleState(0, Example("Hi"), 0, TrainerState())], script)
    if errors:
        raise errors[0]
    return sample, script
