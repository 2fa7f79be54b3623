"""Repetition, frequency and presence penalties, rebuilt from the tokens at every step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tasuki.request import Sampling


def penalise(logits: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
    """Changes one row in place. Repetition counts the prompt too; the other two do not."""
    known = np.fromiter(tokens, np.int64, len(tokens))
    if sampling.repetition_penalty != 1:
        seen = torch.from_numpy(known).to(logits.device)
        scores, penalty = logits[seen], sampling.repetition_penalty
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        written, counts = torch.from_numpy(known[prompt_length:]).unique(return_counts=True)
        costs = counts * sampling.frequency_penalty + sampling.presence_penalty
        logits[written.to(logits.device)] -= costs.to(logits)
