"""The flash-attn adapter, against the signatures in the real packages.

Each stand-in has its package's parameters, and means by them what that package documents.
"""

import ast
import inspect
import sys
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from tasuki.kernels import reference
from tasuki.kernels.cuda import flash
from tasuki.kernels.cuda.trials import Trials, Widths
from tasuki.kernels.interface import AttentionShape, CacheShape
from tasuki.kernels.tensors.kernels import Formats
from tasuki.kernels.tensors.operations import Spans
from tasuki.kernels.tensors.paging import Pages

pytestmark = pytest.mark.hostonly

DOWNLOADS = Path(__file__).parents[2] / ".venv/flash-attn"  # `make test` puts them there
PACKAGES = {
    "flash-attn 2": ("flash_attn", "flash_attn", "flash_attn/flash_attn_interface.py"),
    "flash-attn 3": ("flash_attn_3", "flash_attn_interface", "hopper/flash_attn_interface.py"),
    "flash-attn 4": ("flash_attn_4", "flash_attn.cute", "flash_attn/cute/interface.py"),
}


def real_source(generation):
    path = PACKAGES[generation][2]
    if generation.endswith("4"):
        (wheel,) = DOWNLOADS.glob("*.whl")
        return zipfile.Path(wheel, path).read_text()
    (archive,) = DOWNLOADS.glob("*.tar.gz")  # 3 is published only inside 2's source
    with tarfile.open(archive) as sources:
        return sources.extractfile(f"{archive.name.removesuffix('.tar.gz')}/{path}").read()


def real_signatures(generation):
    for node in ast.parse(real_source(generation)).body:
        if getattr(node, "name", "") in ("flash_attn_varlen_func", "flash_attn_with_kvcache"):
            for parameter in node.args.args:
                parameter.annotation = None
            yield node.name, inspect.signature(eval(f"lambda {ast.unparse(node.args)}: None"))


def stand_in(generation, signature):
    def call(*arguments, **named):
        given = signature.bind(*arguments, **named).arguments
        q, keys, values = list(given.values())[:3]
        table = given.get("page_table", given.get("block_table"))
        lengths = given.get("cache_seqlens", given.get("seqused_k"))
        if lengths is None:
            lengths = given["cu_seqlens_k"].diff()
        starts = given.get("cu_seqlens_q")
        if starts is None:
            assert q.shape[:2] == (len(table), 1)
            starts = torch.arange(len(q) + 1, dtype=torch.int32)
        else:
            assert q.ndim == 3 and given["causal"] and given["max_seqlen_q"] >= starts.diff().max()
        assert given.get("max_seqlen_k", lengths.max()) >= lengths.max()
        assert table.dtype == lengths.dtype == starts.dtype == torch.int32
        assert generation != "flash-attn 2" or keys.shape[1] % 256 == 0
        spans = Spans(starts, lengths, None, table, 0, 0, 0)
        out = reference.attend(q.flatten(0, -3), Pages(keys, values), spans).view(q.shape)
        return (out, None) if generation == "flash-attn 4" else out

    return call


def install(monkeypatch, folder, distribution):
    (folder / f"{distribution}-1.dist-info").mkdir()
    (folder / f"{distribution}-1.dist-info/METADATA").write_text(f"Name: {distribution}\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize("generation", PACKAGES)
def test_each_generation_is_called_as_its_package_defines(generation, monkeypatch, tmp_path):
    distribution, module, _ = PACKAGES[generation]
    functions = {name: stand_in(generation, each) for name, each in real_signatures(generation)}
    install(monkeypatch, tmp_path, distribution)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**functions))
    (found,) = flash.installed()
    assert found.name == generation
    shape, widths = CacheShape((AttentionShape(1, 4, 2, 16),)), Widths(1, 1, 1, False)
    trials = Trials(shape, widths, found.page_size, Formats(torch.float32), torch.device("cpu"))
    trials.attend_prompts(found.prompts)
    assert bool(found.streams) == (generation == "flash-attn 3")
    if found.streams:
        trials.attend_streams(found.streams)


def test_a_build_that_cannot_be_imported_is_logged_and_left_out(monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    install(monkeypatch, tmp_path, "flash_attn")
    with capture_logs() as logs:
        assert not list(flash.installed())
    assert logs[0]["why"] == "undefined symbol"
