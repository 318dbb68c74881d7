"""Cut a micro-batch's completion tokens into chunks, where whole distributions of student and teacher are needed.

A span is a run of the student's tokens with the teacher's for the same text. None crosses into another chunk.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.records import Row
from oneloop.runtime.ranks import upload


class Chunk(NamedTuple):
    size: int
    taught: slice  # of the teacher's completion tokens
    teacher_ids: Tensor
    spans_4S: Tensor  # within the chunk: each distilled span's first and last token, and the teacher's


def chunks_of(rows: Sequence[Row], taught_rows: Collection[Row], limit: int, device: torch.device) -> list[Chunk]:
    """A token that the teacher has not read counts as a span without any of the teacher's."""
    sizes, ids = [np.zeros((2, 0), int) if rows else np.array([[1], [0]])], [np.zeros(0, int)]
    for row in rows:
        covered = 0
        if row in taught_rows:
            teacher_ids, *ends = row.sample.for_teacher
            sizes.append(np.diff(np.array(ends, int), prepend=0))
            ids.append(np.array(teacher_ids, int))
            covered = ends[0][-1]
        sizes.append(np.tile([[1], [0]], row.sample.length - covered))
    ours, theirs = bounds = np.pad(np.concatenate(sizes, 1).cumsum(1), [(0, 0), (1, 0)])
    teacher_ids_T, chunks, first = upload(np.concatenate(ids), device), [], 0
    while first < len(ours) - 1:
        last = max(first + 1, min(int(side.searchsorted(side[first] + limit, "right")) - 1 for side in bounds))
        own, other = bounds[:, first : last + 1] - bounds[:, [first]]
        spans = np.stack([own[:-1], own[1:] - 1, other[:-1], other[1:] - 1])[:, np.diff(other) > 0]
        taught = slice(int(theirs[first]), int(theirs[last]))
        chunks.append(Chunk(int(own[-1]), taught, teacher_ids_T[taught], upload(np.ascontiguousarray(spans), device)))
        first = last
    return chunks
