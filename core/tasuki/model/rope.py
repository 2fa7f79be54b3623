"""The frequencies of rotary position embedding, and the ways of stretching them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tasuki.kernels.interface import Rotary
from tasuki.model.spec import Rope


def rotary(rope: Rope, head_dim: int, device: torch.device) -> Rotary:
    """Every scaling slows each pair by some share of `factor`; they differ in that share."""
    turned = rope.turned(head_dim)
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, turned, 2).float() / turned)
    slowed, scale = torch.zeros_like(frequencies), 1.0
    match rope.rope_type:
        case "linear":
            slowed += 1
        case "proportional":
            slowed += 1
            frequencies[int(rope.partial_rotary_factor * head_dim // 2) :] = 0
        case "llama3":
            turns = frequencies * rope.original_max_position_embeddings / math.tau
            slowed = 1 - _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
        case "yarn":
            slowed, scale = _yarn_shares(rope, turned), _yarn_scale(rope)
    frequencies = torch.lerp(frequencies, frequencies / rope.factor, slowed)
    still = 0, (head_dim - turned) // 2
    scales = pad(torch.full_like(frequencies, scale), still, value=1)
    return Rotary(pad(frequencies, still).to(device), scales.to(device))


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_shares(rope: Rope, head_dim: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        positions_a_radian = rope.original_max_position_embeddings / (turns * math.tau)
        return head_dim / 2 * math.log(positions_a_radian, rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return _ramp(torch.arange(head_dim // 2).float(), max(first, 0), min(last, head_dim - 1))


def _yarn_scale(rope: Rope) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
