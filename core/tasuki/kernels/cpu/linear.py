"""Linear layers, on packed weights."""

from tasuki.kernels.cpu.native import Array, advance, at, compiled, widened
from tasuki.kernels.cpu.program import Part, share
from tasuki.kernels.cpu.tile import LANES, PANEL, multiply_tile

PREFETCH_BYTES = 3072
# With this many rows for each thread, it is quicker for each to read every weight than for rows to
# pass between cores.
BAND_ROWS = 48


@compiled
def linear(part: Part, x: Array, panels: Array, bias: Array, out: Array, height: int) -> None:
    """out = x @ weight.T + bias. `out` has room for whole panels, and `bias` may be empty."""
    bands = max(min(part.threads, len(x) // BAND_ROWS), 1)
    for item in share(part, bands * len(panels)):
        band, panel = divmod(item, len(panels))
        first, last = len(x) * band // bands, len(x) * (band + 1) // bands
        multiply_panel(x, first, last, panels, panel, out, panel, height)
        biases = at(bias, panel * PANEL)
        for row in range(first, last if len(bias) else 0):
            sums = at(out, row, panel * PANEL)
            for column in range(min(PANEL, len(bias) - panel * PANEL)):
                sums[column] += biases[column]


@compiled
def multiply_panel(
    x: Array, first: int, last: int, panels: Array, panel: int, out: Array, place: int, height: int
) -> None:
    """Those rows by that panel, into panel `place` of `out`."""
    depth, step = panels.shape[1], panels.strides[1]
    rows, tiles = last - first, -((first - last) // height)
    weights = at(panels, panel), at(panels, panel, 0, LANES), step
    for tile in range(tiles):
        top, bottom = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
        if tiles == 1:
            coming, pace = at(panels, panel, PREFETCH_BYTES // step), step
        else:  # the tiles fetch the next panel between them, so that memory is never idle
            coming, pace = at(panels, panel + 1, depth * tile // tiles), -(-step // tiles)
        ahead = coming, advance(coming, LANES), pace
        inputs, outputs = (at(x, top), x.strides[0]), (at(out, top, place * PANEL), out.strides[0])
        multiply_tile(bottom - top, depth, inputs, weights, outputs, ahead)


@compiled
def embed(part: Part, tokens: Array, panels: Array, out: Array) -> None:
    """Look rows up in a packed matrix, so that a tied head and its embedding are one copy."""
    for row in share(part, len(tokens)):
        panel, column = divmod(tokens[row], PANEL)
        for k in range(panels.shape[1]):
            at(out, row)[k] = widened(panels[panel, k, column])
