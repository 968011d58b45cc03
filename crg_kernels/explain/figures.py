"""A trace's maps in matplotlib."""

from typing import TYPE_CHECKING

from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from crg_kernels.explain.trace import Trace

_TITLES = {"visual": "Δvis", "text": "Δtxt", "vri": "VRI", "attention": "VAR", "gates": "Text gates"}


def head_maps(trace: "Trace", token: int) -> Figure:
    figure = Figure((12, 5.5), layout="constrained")
    piece, grounding = trace.reading.pieces[token], trace.reading.grounding[token]
    figure.suptitle(f"{piece!r}: grounding {grounding:.2f}", parse_math=False)
    *panels, photo = figure.subplots(2, 3).flat
    ticks = range(0, len(trace.layers), 4)
    for axes, (name, title) in zip(panels, _TITLES.items(), strict=True):
        signed = name in ("visual", "text")
        colours, norm = ("RdBu_r", CenteredNorm()) if signed else ("cividis", Normalize(0, 1))
        figure.colorbar(axes.imshow(getattr(trace, name)[token].T.numpy(), colours, norm, aspect="auto"))
        axes.set(title=title, xlabel="Layer", ylabel="Head")
        axes.set_xticks(ticks, [trace.layers[tick] for tick in ticks])
    width, height = trace.photo.size
    photo.imshow(trace.photo, extent=(0, width, height, 0))
    if trace.sources is not None:
        left, top, right, bottom = trace.box
        extent = (left * width, right * width, bottom * height, top * height)
        photo.imshow(trace.sources[token].clamp(min=0).numpy(), "cividis", alpha=0.6, extent=extent)
    photo.set(title="Where Δvis came from", xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    return figure
