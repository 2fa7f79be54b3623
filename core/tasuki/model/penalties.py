"""Repetition, frequency and presence penalties, rebuilt from the tokens at every step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tasuki.kernels.tensors.stream import upload
from tasuki.request import Sampling


@dataclass(frozen=True)
class History:
    """The tokens before the one that a row of logits is for."""

    row: int
    sampling: Sampling
    tokens: Sequence[int]
    prompt_length: int
    carried_from: int | None  # where one more is, among those that the step before sampled


def penalise(logits: Tensor, histories: Sequence[History], sampled: Tensor | None) -> None:
    """In place, in a fixed number of operations, none of which waits for the device.

    Repetition counts the prompt too. The other two count only what has been written.
    """
    if repeating := [each for each in histories if each.sampling.repetition_penalty != 1]:
        cells, owner = _cells(logits, repeating, [each.tokens for each in repeating], sampled)
        penalties = np.array([each.sampling.repetition_penalty for each in repeating], np.float32)
        scores, penalty = logits[cells], upload(penalties, logits.device)[owner]
        logits[cells] = torch.where(scores > 0, scores / penalty, scores * penalty)
    costs = [
        (each.sampling.frequency_penalty, each.sampling.presence_penalty) for each in histories
    ]
    if any(map(any, costs)):
        answers = [each.tokens[each.prompt_length :] for each in histories]
        cells, owner = _cells(logits, histories, answers, sampled)
        counts = logits.new_zeros(len(histories) * logits.shape[1])
        places = owner * logits.shape[1] + cells[1]
        counts.index_add_(0, places, counts.new_ones(len(places)))
        frequency, presence = upload(np.array(costs, np.float32), logits.device)[owner].T
        logits[cells] -= counts[places] * frequency + presence


def _cells(
    logits: Tensor,
    histories: Sequence[History],
    counted: Sequence[Sequence[int]],
    sampled: Tensor | None,
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The row and column of each counted or carried token, and which history it is from.

    A token that is repeated has several cells, which are all given the same value.
    """
    device = logits.device
    tokens = upload(np.concatenate([np.array(each, np.int32) for each in counted]), device)
    owners = np.repeat(np.arange(len(histories), dtype=np.int32), list(map(len, counted)))
    carriers = [n for n, each in enumerate(histories) if each.carried_from is not None]
    if carriers and sampled is not None:
        places = upload(np.array([histories[n].carried_from for n in carriers]), device)
        tokens = torch.cat((tokens, sampled[places].clamp(min=0)))
        owners = np.append(owners, np.array(carriers, np.int32))
    owner = upload(owners, device)
    rows = upload(np.array([each.row for each in histories], np.int32), device)
    return (rows[owner], tokens), owner
