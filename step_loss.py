"""The loss of one micro-batch: the three terms over its rows, with logits made a chunk at a time.

Shapes: T completion tokens of the micro-batch, C tokens of a chunk, V vocabulary, W model width.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oneloop.losses.options import PolicyOptions
from oneloop.losses.policy import kl_estimate, policy_loss, sampler_correction
from oneloop.models.network import Head, Network
from oneloop.records import Row

TERMS = ("policy", "cross_entropy")


def term_counts(rows: Sequence[Row]) -> dict[str, float]:
    """Each term's denominator, over all rows, forwarded or not."""
    return {name: sum(term.count for row in rows if (term := getattr(row, name))) for name in TERMS}


class MicroBatch:
    """One rank's rows in one round. With no rows, it holds one token of weight zero."""

    def __init__(self, rows: Sequence[Row], network: Network, temperature: float, chunk_tokens: int) -> None:
        self.rows, self.network, self.temperature, self.chunk_tokens = (rows, network, temperature, chunk_tokens)
        self.lengths = [len(row.sample.completion_ids) for row in rows]
        self.tokens_T = self._per_token([row.sample.completion_ids for row in rows]).long()
        self.row_T = self._per_token([[number] * length for number, length in enumerate(self.lengths)]).long()
        self.sampled_T = self._per_row([row.sample.logprobs is not None for row in rows]).bool()
        self.sampler_logp_T = self._per_token(
            [row.sample.logprobs or [0.0] * length for row, length in zip(rows, self.lengths, strict=True)]
        )
        self.old_logp_T: Tensor | None = None  # stays None if the weights have not moved since sampling
        self.reference_logp_T: Tensor | None = None

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """Collective."""
        return self._forward()["logp"]

    def loss(self, options: PolicyOptions, counts: dict[str, float], sums: Counter[str]) -> Tensor:
        """This micro-batch's share of the step's loss. Adds to the `sums` that metrics come from. Collective."""
        out = self._forward()
        logp_T = out["logp"]
        old_logp_T = logp_T.detach() if self.old_logp_T is None else self.old_logp_T
        advantage_T = self._per_row([row.advantage or 0.0 for row in self.rows])
        policy_T, clipped_T = policy_loss(options, logp_T, old_logp_T, advantage_T, self.row_T)
        correction_T = sampler_correction(options.sampler_correction, old_logp_T, self.sampler_logp_T)
        policy_T = policy_T * torch.where(self.sampled_T, correction_T, 1.0)
        token_losses = {"policy": policy_T, "cross_entropy": -out.get("untempered_logp", logp_T)}
        weights = {name: self._weights(name) / (counts[name] or 1) for name in TERMS}

        has_policy_T = weights["policy"] != 0
        means = {
            "entropy": (out["entropy"], self._per_row([True] * len(self.rows)).bool()),
            "policy/clipped": (clipped_T, has_policy_T),
        }
        if self.reference_logp_T is not None:
            kl_T = kl_estimate(logp_T, self.reference_logp_T)
            token_losses["policy"] = policy_T + options.kl_beta * kl_T
            means["policy/kl"] = (kl_T, has_policy_T)
        terms = {name: (weights[name] * token_losses[name]).sum() for name in TERMS}
        for name, (values_T, where_T) in means.items():
            add_mean(sums, name, values_T, where_T)
        if self.old_logp_T is None:
            self.add_gap(sums, old_logp_T)
        sums.update({f"loss/{name}": float(term.detach()) for name, term in terms.items() if counts[name]})  # type: ignore[arg-type]
        return torch.stack(list(terms.values())).sum()

    def add_gap(self, sums: Counter[str], logp_T: Tensor) -> None:
        add_mean(sums, "rollout/logprob_gap", (logp_T - self.sampler_logp_T).abs(), self.sampled_T)

    def _forward(self) -> dict[str, Tensor]:
        def consume(states_TW: Tensor, head: Head) -> dict[str, Tensor]:
            chunks = list(zip(states_TW.split(self.chunk_tokens), self.tokens_T.split(self.chunk_tokens), strict=True))
            outputs = []
            for number, chunk in enumerate(chunks, 1):
                compute = functools.partial(self._chunk, head)
                # Logits are made again in the backward pass, but for the last chunk's, which it needs first.
                if number < len(chunks) and torch.is_grad_enabled():
                    compute = functools.partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
                outputs.append(compute(*chunk))
            return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}

        return self.network.read([row.ids for row in self.rows], consume)

    def _chunk(self, head: Head, states_CW: Tensor, tokens_C: Tensor) -> dict[str, Tensor]:
        logits_CV = head(states_CW)
        logp_CV = (logits_CV if self.temperature == 1 else logits_CV / self.temperature).log_softmax(-1)
        out = {"logp": logp_CV.gather(1, tokens_C[:, None])[:, 0]}
        if self.temperature != 1 and any(row.cross_entropy for row in self.rows):
            out["untempered_logp"] = logits_CV.log_softmax(-1).gather(1, tokens_C[:, None])[:, 0]
        del logits_CV
        with torch.no_grad():
            out["entropy"] = -logp_CV.exp().mul_(logp_CV).sum(-1)
        return out

    def _weights(self, name: str) -> Tensor:
        terms = zip((getattr(row, name) for row in self.rows), self.lengths, strict=True)
        return self._per_token([term.weights(length) if term else [0.0] * length for term, length in terms])

    def _per_token(self, rows: Sequence[Sequence[float]]) -> Tensor:
        values = [value for row in rows for value in row] or [0]
        return torch.tensor(values, dtype=torch.float32, device=self.network.device)

    def _per_row(self, values: Sequence[float]) -> Tensor:
        return self._per_token([values])[self.row_T]


def add_mean(sums: Counter[str], name: str, values_T: Tensor, where_T: Tensor) -> None:
    """A metric is `sums[name] / sums[name + "#"]`, once all micro-batches of all ranks are added up."""
    sums.update({name: float(values_T.detach()[where_T].sum()), f"{name}#": int(where_T.sum())})  # type: ignore[arg-type]
