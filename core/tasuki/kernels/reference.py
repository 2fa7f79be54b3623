"""The operations in plain torch: right on any device, and the oracle for the other kernels."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tasuki.kernels import noise
from tasuki.kernels.interface import NOT_FINITE, Norm
from tasuki.kernels.tensors.eight_bit import quantize
from tasuki.kernels.tensors.operations import NO_SLOT, Operations, Spans
from tasuki.kernels.tensors.paging import Pages


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return _rms_norm(total, norm), total


def rotate_store(
    qkv: Tensor, rotation: Tensor, head_norms: tuple[Norm, Norm] | None, slots: Tensor, pages: Pages
) -> Tensor:
    _, page_size, kv_heads, head_dim = pages.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    queries, keys, values = heads.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    if head_norms:
        queries, keys = _rms_norm(queries, head_norms[0]), _rms_norm(keys, head_norms[1])
    real = slots != NO_SLOT
    places = slots[real] // page_size, slots[real] % page_size
    # flash-attn multiplies the unused rows of a page by 0, so none may be left NaN for later.
    for kind, new in enumerate((_rotate(keys, rotation)[real], values[real].nan_to_num(0, 0, 0))):
        if pages.scales is not None:
            new, scales = quantize(new, pages.keys.dtype)
            pages.scales[:, kind][places] = scales[..., 0]
        (pages.keys, pages.values)[kind][places] = new
    return _rotate(queries, rotation)


def attend(queries: Tensor, pages: Pages, spans: Spans) -> Tensor:
    attended = []
    rows = pairwise(spans.starts.tolist())
    for (start, end), length, table in zip(
        rows, spans.lengths.tolist(), spans.page_table, strict=True
    ):
        used = table[: -(-length // pages.keys.shape[1])]
        keys, values = read_pages(pages, used).flatten(1, 2)[:, :length].to(queries.dtype)
        positions = torch.arange(length, device=queries.device)
        visible = positions <= positions[start - end :, None]
        query, key, value = (x.transpose(0, 1)[None] for x in (queries[start:end], keys, values))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, attn_mask=visible, enable_gqa=True
        )
        attended.append(mixed[0].transpose(0, 1))
    return torch.cat(attended)


def read_pages(pages: Pages, numbers: Tensor) -> Tensor:
    """Their keys, and their values: [2, pages, page size, kv heads, head dim] float32."""
    cells = torch.stack((pages.keys[numbers].float(), pages.values[numbers].float()))
    return (
        cells if pages.scales is None else cells * pages.scales[numbers].transpose(0, 1)[..., None]
    )


def gate(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=-1)
    return functional.silu(gates) * ups


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    rows = zip(logits, keys, settings.tolist(), strict=True)
    tokens = [_sample(row, key, *chosen) for row, key, chosen in rows]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


OPERATIONS = Operations(
    description="reference",
    capturable=False,
    add_norm=add_norm,
    rotate_store=rotate_store,
    attend_prompts=attend,
    attend_streams=attend,
    gate=gate,
    quantize=quantize,
    sample=sample,
)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
    return scaled.to(x.dtype) * norm.weight


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(heads.dtype)


def _sample(
    logits: Tensor, key: Tensor, temperature: float, top_k: float, top_p: float, min_p: float
) -> int:
    if not logits.max().isfinite():
        return NOT_FINITE
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / temperature).exp()
    ranked = weights.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[int(top_k) - 1]]
    if top_p < 1:
        ranked = ranked[: int((ranked.cumsum(0) < top_p * ranked.sum()).sum()) + 1]
    kept = weights >= ranked[-1].clamp(min=min_p)
    bits = noise.uniform_bits(key, torch.arange(len(logits), device=logits.device))
    waits = -torch.log1p(-(bits + 0.5) / 2**noise.UNIFORM_BITS)
    return int(torch.where(kept, weights / waits, -1).argmax())
