"""The operations in plain torch: right on any device, and the oracle for the other kernels."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tasuki.kernels import noise
from tasuki.kernels.interface import (
    FOLLOWER,
    HISTORY,
    NOT_FINITE,
    ORIGIN,
    STATES,
    Activation,
    DeltaRule,
    DeltaShape,
    Experts,
    HeadNorms,
    Linear,
    Norm,
    Origin,
)
from tasuki.kernels.tensors.eight_bit import quantize
from tasuki.kernels.tensors.operations import NO_SLOT, Operations, Runs, Spans
from tasuki.kernels.tensors.paging import Cells, Pages


def linear(
    x: Tensor, layer: Linear, to_fp8: Callable[[Tensor], tuple[Tensor, Tensor]] = quantize
) -> Tensor:
    if layer.scales is None:
        return functional.linear(x, layer.weight, layer.bias)
    codes, scales = to_fp8(x)
    kind = x.dtype if x.is_cpu else torch.bfloat16  # the one that every GPU and torch can give
    out = torch._scaled_mm(codes, layer.weight.T, scales, layer.scales, out_dtype=kind)
    return out.to(x.dtype) if layer.bias is None else out.to(x.dtype) + layer.bias


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return _rms_norm(total, norm), total


def rotate_store(
    qkv: Tensor, rotation: Tensor, norms: HeadNorms | None, slots: Tensor | None, pages: Pages
) -> Tensor:
    _, page_size, kv_heads, head_dim = pages.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    if slots is None:
        return _rotate(_rms_norm(heads, norms.query) if norms else heads, rotation)
    queries, keys, values = heads.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    if norms:
        queries, keys = _rms_norm(queries, norms.query), _rms_norm(keys, norms.key)
        if norms.values:
            values = _rms_norm(values, Norm(torch.ones_like(norms.key.weight), norms.key.epsilon))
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
        if start == end:
            continue
        size, window = pages.keys.shape[1], pages.window or length
        first = max(length - (end - start) + 1 - window, 0)
        used = read_pages(pages, table[first // size : -(-length // size)]).flatten(1, 2)
        keys, values = used.narrow(1, first % size, length - first).to(queries.dtype)
        positions = torch.arange(first, length, device=queries.device)
        behind = positions[start - end :, None] - positions
        visible = (behind >= 0) & (behind < window)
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


def recur(x: Tensor, rule: DeltaRule, cells: Cells, runs: Runs) -> Tensor:
    shape, pool = cells.shape, cells.pool
    in_page, pages = pool.shape[1] // shape.cell, (runs.states.shape[1] - STATES) // 2
    numbers = cells.first + torch.arange(shape.value_heads, device=x.device)
    every = pool[:, : in_page * shape.cell].unflatten(1, (in_page, -1))
    out = x.new_zeros(len(x), shape.value_heads * shape.value_dim)
    starts, followers = runs.starts.tolist(), set[int]()
    for sequence, entry in enumerate(runs.states):
        if entry[ORIGIN] == Origin.LEADER and sequence not in followers:
            continue
        followers.add(int(entry[FOLLOWER]))
        source, target = (entry[STATES + at + numbers // in_page] for at in (0, pages))
        state = every[source, numbers % in_page]
        if entry[ORIGIN] == Origin.NOTHING:
            state.zero_()
        for row in range(starts[sequence], starts[sequence + 1]):
            out[row] = _delta_step(x[row].float(), rule, shape, state).flatten()
        every[target, numbers % in_page] = state
    return out


def experts(x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
    def multiply(rows: Tensor, stack: Linear, number: int) -> Tensor:
        weight = stack.weight.narrow(0, number * stack.outputs, stack.outputs)
        product = rows @ weight.to(x.dtype).T
        return product if stack.scales is None else (product * stack.scales[number]).to(x.dtype)

    weights, chosen = scores.softmax(1, dtype=torch.float32).topk(experts.chosen)
    if experts.renormalised:
        weights = weights / weights.sum(1, keepdim=True)
    results = x.new_empty(*chosen.shape, experts.down.outputs)
    for number in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == number)
        gates, ups = multiply(x[rows], experts.gate_up, number).chunk(2, dim=1)
        results[rows, ranks] = multiply(gate(gates, experts.activation, ups), experts.down, number)
    return (results * (weights * experts.scales[chosen])[..., None]).sum(1).to(x.dtype)


def gate(gates: Tensor, activation: Activation, ups: Tensor) -> Tensor:
    if activation is Activation.GELU:
        return functional.gelu(gates, approximate="tanh") * ups
    return (functional.silu(gates) if activation is Activation.SILU else gates.sigmoid()) * ups


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    rows = zip(logits, keys, settings.tolist(), strict=True)
    tokens = [_sample(row, key, *chosen) for row, key, chosen in rows]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


OPERATIONS = Operations(
    description="reference",
    capturable=False,
    linear=linear,
    add_norm=add_norm,
    rotate_store=rotate_store,
    attend_streams=attend,
    attend_mixed=attend,
    attend_prompts=attend,
    recur=recur,
    experts=experts,
    gate=gate,
    sample=sample,
)


def _delta_step(x: Tensor, rule: DeltaRule, shape: DeltaShape, cells: Tensor) -> Tensor:
    """One token, for every head. `cells` is changed in place."""
    heads, dim, value_dim = shape.value_heads, shape.key_dim, shape.value_dim
    channels = [shape.key_heads * dim, shape.key_heads * dim, heads * value_dim]
    *inputs, gates, strengths, levels = x.split([*channels, heads * value_dim, heads, heads])
    sizes = [dim * shape.row, HISTORY * dim, HISTORY * dim, HISTORY * value_dim]
    matrix, *histories = cells[:, : sum(sizes)].split(sizes, dim=1)

    def convolved(new: Tensor, taps: Tensor, history: Tensor) -> Tensor:
        def by_head(rows: Tensor) -> Tensor:
            own: Tensor = rows.unflatten(1, (-1, history.shape[1] // HISTORY)).transpose(0, 1)
            return own.repeat_interleave(heads // len(own), 0)

        window = torch.cat((history.unflatten(1, (HISTORY, -1)), by_head(new[None])), dim=1)
        history.copy_(window[:, 1:].flatten(1))
        return functional.silu((window * by_head(taps)).sum(1))

    query, key, value = map(convolved, inputs, rule.taps.split(channels, dim=1), histories)
    query, key = (each * torch.rsqrt(each.square().sum(1, True) + 1e-6) for each in (query, key))
    state = matrix.unflatten(1, (dim, -1))[..., :value_dim]
    state *= torch.exp(-rule.rates * functional.softplus(levels + rule.biases))[:, None, None]
    change = (value - (state * key[..., None]).sum(1)) * strengths.sigmoid()[:, None]
    state += key[..., None] * change[:, None]
    result = (state * query[..., None]).sum(1) / dim**0.5
    return gate(gates.view(heads, -1), Activation.SILU, _rms_norm(result, rule.norm))


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
    return (scaled * norm.weight).to(x.dtype)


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
