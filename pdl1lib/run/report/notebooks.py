"""An executed notebook as HTML fragments, without its parameters, progress bars or warnings."""

from pathlib import Path
from typing import Any

import mistune
from markupsafe import Markup, escape

from pdl1lib.files import read_json
from pdl1lib.run.privacy import Pseudonymizer
from pdl1lib.run.source_code import is_parameter_cell


def render_notebook_cells(path: Path, pseudonymizer: Pseudonymizer) -> list[dict[str, Any]]:
    cells: list[dict[str, Any]] = []
    for cell in read_json(path)["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            cells.append({"outputs": [Markup(mistune.html(source))]})
        elif not is_parameter_cell(cell):
            cells.append(
                {
                    "code": pseudonymizer.redact_text(source),
                    "outputs": [_render_output(output, pseudonymizer) for output in cell.get("outputs", [])],
                }
            )
    return cells


def _render_output(output: dict[str, Any], pseudonymizer: Pseudonymizer) -> Markup:
    data, metadata = output.get("data", {}), output.get("metadata", {})
    if figure := metadata.get("pdl1_figure"):
        return Markup(
            '<figure><a href="figures/{name}.webp"><img src="figures/{name}.webp" width="{width}" alt="{name}"></a>'
            '<span class="files"><a href="figures/{name}.pdf">PDF</a> <a href="figures/{name}.csv">source data</a>'
            "</span></figure>"
        ).format(name=figure, width=(metadata.get("image/jpeg") or metadata["image/png"])["width"])
    if "text/html" in data:
        return Markup("".join(data["text/html"]))
    if "image/png" in data:
        return Markup('<img alt="" src="data:image/png;base64,{}">').format("".join(data["image/png"]))
    text = output["text"] if output.get("name") == "stdout" else data.get("text/plain", "")
    if not text or "application/vnd.jupyter.widget-view+json" in data:
        return Markup()
    return Markup("<pre>{}</pre>").format(escape(pseudonymizer.redact_text("".join(text))))
