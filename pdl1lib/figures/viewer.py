"""A slide to pan and zoom under its heatmap, as one HTML page that needs no server and no network."""

import base64
import html
import io
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
from bokeh.embed import file_html
from bokeh.layouts import column, row
from bokeh.models import LinearColorMapper, PlainText, Range1d, WheelZoomTool
from bokeh.models.annotations import ColorBar, ScaleBar
from bokeh.models.renderers import GlyphRenderer
from bokeh.models.widgets import Checkbox, Slider
from bokeh.plotting import figure
from bokeh.resources import INLINE
from IPython.display import display_html
from PIL import Image

from pdl1lib.slides import Thumbnail

FRAME = np.array([600, 460])  # width and height on the screen, in pixels
OPACITY = 0.5
PAGE_TEMPLATE = """
{% block postamble %}<style>body, h1 { font: 14px sans-serif; } h1 { margin: 6px; }</style>{% endblock %}
{% block contents %}<h1>{{ title | e }}</h1>{{ super() }}{% endblock %}
"""

Detail = tuple[int, int, int, np.ndarray]
"""A tile's x, y and width in level-0 pixels, and its uint8 RGB pixels."""


def build_slide_viewer(
    thumbnail: Thumbnail,
    heatmap: np.ndarray,
    value_name: str,
    colormap: str,
    details: Sequence[Detail] = (),
    title: str = "Slide",
) -> str:
    """The page. `heatmap` is as large as the thumbnail, from 0 to 1, and NaN where there is no tile.

    `details` are outlined, and embedded at full resolution.
    """
    if heatmap.shape != thumbnail.pixels.shape[:2] or ((heatmap < -1e-6) | (heatmap > 1 + 1e-6)).any():
        raise ValueError("The heatmap must have the thumbnail's shape, and values from 0 to 1.")
    mpp = thumbnail.mpp / thumbnail.downsample
    corner, size = np.multiply(thumbnail.origin, mpp), np.multiply(heatmap.shape[::-1], thumbnail.mpp)
    plot = _create_plot(corner, size)
    _add_image(plot, _encode_data_uri(thumbnail.pixels, "jpeg"), corner, size)
    for x, y, tile_size, pixels in details:
        _add_image(plot, _encode_data_uri(pixels, "jpeg"), np.array([x, y]) * mpp, np.full(2, tile_size * mpp))

    colors = mpl.colormaps[colormap].with_extremes(bad=(0, 0, 0, 0))
    layer = _add_image(plot, _encode_data_uri(colors(heatmap, bytes=True), "png"), corner, size, OPACITY)
    if details:
        left, top, tile_sizes = np.array([detail[:3] for detail in details]).T * mpp
        plot.block(left, top, tile_sizes, tile_sizes, fill_color=None, line_color="black")
    palette = [mpl.colors.to_hex(color) for color in colors(np.linspace(0, 1, 256))]
    mapper = LinearColorMapper(palette=palette, low=0, high=1)
    # Bokeh would typeset a bare string that holds dollar signs.
    name = PlainText(text=value_name)
    plot.add_layout(ColorBar(color_mapper=mapper, title=name, title_text_font_style="normal"), "right")

    toggle = Checkbox(label="Heatmap", active=True, align="center")
    toggle.js_link("active", layer, "visible")
    opacity = Slider(title="Opacity", start=0, end=1, step=0.05, value=OPACITY, width=200)
    opacity.js_link("value", layer.glyph, "global_alpha")
    return file_html(column(row(toggle, opacity, spacing=20), plot), INLINE, title, template=PAGE_TEMPLATE)


def show_page(page: str) -> None:
    """Show a `build_slide_viewer` page as a notebook output. Its script cannot reach the notebook around it."""
    display_html(
        f'<iframe title="Slide viewer" sandbox="allow-scripts" width="100%" height="{FRAME[1] + 130}" '
        f'style="border: 0; background: white" srcdoc="{html.escape(page)}"></iframe>',
        raw=True,
    )


def _create_plot(corner: np.ndarray, size: np.ndarray) -> figure:
    """Axes in microns, y downwards. Frame and ranges have one shape, and no tool stretches a single axis."""
    span = FRAME * (size / FRAME).max()
    left, top = corner + (size - span) / 2
    zoom = WheelZoomTool(zoom_on_axis=False)
    plot = figure(
        frame_width=int(FRAME[0]),
        frame_height=int(FRAME[1]),
        x_range=Range1d(start=left, end=left + span[0]),
        y_range=Range1d(start=top + span[1], end=top),
        tools=["pan", zoom, "reset"],
        active_scroll=zoom,
        x_axis_type=None,
        y_axis_type=None,
    )
    plot.toolbar.logo = None
    plot.add_layout(ScaleBar(range=plot.x_range, unit="µm", location="bottom_right"))
    return plot


def _add_image(plot: figure, uri: str, corner: np.ndarray, size: np.ndarray, opacity: float = 1) -> GlyphRenderer:
    (x, y), (width, height) = corner.tolist(), size.tolist()
    return plot.image_url([uri], x, y, width, height, anchor="top_left", global_alpha=opacity)


def _encode_data_uri(pixels: np.ndarray, image_format: str) -> str:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, image_format, quality=80)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
