"""Log-probabilities under top-p and top-k, which are normalised over the set of tokens that the sampler kept.

The set is the one that the engine reported with each token. The trainer does not choose it again, since newer weights
would keep other tokens, and the ratio would then compare two distributions that have different supports.

Shapes: T completion tokens of the micro-batch, C tokens of a chunk, V vocabulary, K kept ids of all tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from oneloop.records import Row
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import upload


class KeptMasks:
    """The kept sets of a micro-batch's tokens, on the device. A row without any, such as a reference, keeps all ids."""

    def __init__(self, rows: Sequence[Row], ids_T: Tensor) -> None:
        """Upload the rows' kept sets. `ids_T` are the rows' completion ids, end to end."""
        kept_ids, sizes = [np.zeros(0, np.int32)], []
        for row in rows:
            sample = row.sample
            if sample.kept_sets is None:
                sizes.append(np.zeros(sample.length, np.int64))
                continue
            if len(sample.kept_sets.sizes) < sample.length:
                raise UserError(
                    "A row's sample has more tokens than were sampled under rollout.top_p or rollout.top_k. "
                    "If the engine did not write them, set its `logprobs` to None."
                )
            kept_sets = sample.kept_sets.first(sample.length)
            kept_ids.append(np.asarray(kept_sets.ids, np.int32))
            sizes.append(np.asarray(kept_sets.sizes, np.int64))
        sizes_T = np.concatenate(sizes)
        self.ids_T = ids_T
        self.starts = np.r_[0, sizes_T.cumsum()]  # where each token's set begins in `kept_ids_K`
        self.kept_ids_K = upload(np.concatenate(kept_ids), ids_T.device)
        self.sizes_T = upload(sizes_T, ids_T.device)

    def mask(self, first: int, logits_CV: Tensor) -> Tensor:
        """Return which entries of a chunk of logits were kept. The chunk begins at the micro-batch's token `first`."""
        stop = first + len(logits_CV)
        sizes_C = self.sizes_T[first:stop]
        kept_ids = self.kept_ids_K[self.starts[first] : self.starts[stop]]
        positions = torch.repeat_interleave(sizes_C, output_size=len(kept_ids))
        mask_CV = (sizes_C == 0)[:, None].expand_as(logits_CV).contiguous()
        mask_CV.view(-1).index_fill_(0, positions * logits_CV.shape[1] + kept_ids, True)
        return mask_CV.scatter_(1, self.ids_T[first:stop, None], True)  # A token that was sampled was kept.


def chosen_logprobs(logp_CV: Tensor, ids_C: Tensor, kept_CV: Tensor | None) -> Tensor:
    """Return the log-probability of each token in `ids_C`. With a mask, it is normalised over the kept entries."""
    logp_C = logp_CV.gather(1, ids_C[:, None])[:, 0]
    if kept_CV is None:
        return logp_C
    return logp_C - logp_CV.masked_fill(~kept_CV, -torch.inf).logsumexp(-1)
