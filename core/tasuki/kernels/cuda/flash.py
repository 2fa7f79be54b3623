"""flash-attn 2, 3 and 4, which are nearly one call under different names."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import structlog
from torch import Tensor

from tasuki.kernels.tensors.operations import Attention, Spans
from tasuki.kernels.tensors.paging import Pages

log = structlog.get_logger()


@dataclass(frozen=True)
class Flash:
    name: str
    page_size: int  # the one that suits it best
    prompts: Attention
    streams: Attention | None


def installed() -> Iterator[Flash]:
    """Best first. They are told apart by distribution, since 2 has an early copy of 4 inside it."""
    for distribution, modules, adapt in _GENERATIONS:
        if not any(True for _ in distributions(name=distribution)):
            continue
        problems = []
        for name in modules:
            try:
                module = importlib.import_module(name)
            except Exception as error:  # typically a build for another torch or CUDA
                problems.append(str(error))
            else:
                yield adapt(module)
                break
        else:
            log.warning("kernels not used", package=distribution, why="; ".join(problems))


def _causal(function: Any, queries: Tensor, pages: Pages, spans: Spans, **own: Any) -> Any:
    common = {"cu_seqlens_q": spans.starts, "max_seqlen_q": spans.longest_query, "causal": True}
    return function(queries, pages.keys, pages.values, **common, **own)


def _second(module: Any) -> Flash:
    def prompts(queries: Tensor, pages: Pages, spans: Spans) -> Any:
        return _causal(
            *(module.flash_attn_varlen_func, queries, pages, spans),
            cu_seqlens_k=spans.context_starts,
            max_seqlen_k=spans.longest_context,
            block_table=spans.page_table,
        )

    # It takes no page that is not a multiple of 256. It splits streams by the table's width, which
    # in a graph is the longest context, so all of a usual one would fall to the first split.
    return Flash("flash-attn 2", 256, prompts, None)


def _third(module: Any) -> Flash:
    attend = module.flash_attn_with_kvcache

    def prompts(queries: Tensor, pages: Pages, spans: Spans) -> Any:
        own = {"cache_seqlens": spans.lengths, "page_table": spans.page_table}
        return _causal(attend, queries, pages, spans, **own)

    def streams(queries: Tensor, pages: Pages, spans: Spans) -> Any:
        own = {"cache_seqlens": spans.lengths, "page_table": spans.page_table}
        return attend(queries[:, None], pages.keys, pages.values, **own)[:, 0]

    return Flash("flash-attn 3", 128, prompts, streams)


def _fourth(module: Any) -> Flash:
    def prompts(queries: Tensor, pages: Pages, spans: Spans) -> Any:
        out, _ = _causal(
            *(module.flash_attn_varlen_func, queries, pages, spans),
            seqused_k=spans.lengths,
            max_seqlen_k=spans.longest_context,
            page_table=spans.page_table,
        )
        return out

    # It does not split contexts on every GPU, so streams are left to our own kernel.
    return Flash("flash-attn 4", 128, prompts, None)


_GENERATIONS = (
    ("flash-attn-3", ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), _third),
    ("flash-attn-4", ("flash_attn.cute",), _fourth),
    ("flash-attn", ("flash_attn",), _second),
)
