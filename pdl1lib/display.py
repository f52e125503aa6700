"""HTML for the objects that a notebook displays. Users' text is escaped."""

import base64
import html
import io
from collections.abc import Mapping
from typing import Any


def render_table(title: str, values: Mapping[str, Any]) -> str:
    texts = {key: f"{value:.3g}" if isinstance(value, float) else str(value) for key, value in values.items()}
    cell = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {cell}>{html.escape(key)}</th><td {cell}>{html.escape(text)}</td></tr>" for key, text in texts.items()
    )
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(title)}</b><table>{rows}</table></div>'


def render_figure(figure: Any) -> str:
    """A Matplotlib figure at its own size, with twice the pixels for dense screens."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="jpeg", dpi=160, pil_kwargs={"quality": 88})
    return render_jpeg(buffer.getvalue(), round(80 * figure.get_figwidth()))


def render_jpeg(data: bytes, width: int) -> str:
    return f'<img width="{width}" alt="" src="data:image/jpeg;base64,{base64.b64encode(data).decode()}">'
