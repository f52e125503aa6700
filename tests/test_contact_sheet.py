from itertools import combinations

import numpy as np
import pytest

from pdl1lib.figures.maps import plot_contact_sheet
from pdl1lib.params.tiling import Tiling
from pdl1lib.simulate import write_pyramid
from pdl1lib.slides import lay_grid, open_slide


@pytest.mark.parametrize(("slide_count", "min_panel_inches"), [(1, 5), (5, 3), (48, 1.5)])
def test_panels_are_large_and_titles_are_complete_and_legible(tmp_path, slide_count, min_panel_inches):
    write_pyramid(tmp_path / "a.svs", np.full((512, 512, 3), (200, 110, 170), np.uint8), 0.5)
    with open_slide(tmp_path / "a.svs") as slide:
        preview, grid = slide.thumbnail(320), lay_grid(slide, Tiling())
    names = [f"TCGA-AA-3500-01A-01-BS1.F00D{index:04}" for index in range(slide_count)]
    figure = plot_contact_sheet([(name, preview, grid) for name in names])
    figure.draw_without_rendering()
    panels = figure.axes[:slide_count]
    assert ["".join(ax.get_title().split()) for ax in panels] == [f"{name}({len(grid)})" for name in names]
    assert min(ax.get_window_extent().height for ax in panels) >= min_panel_inches * figure.dpi
    assert min(ax.title.get_size() for ax in panels) >= 8
    assert not any(a.overlaps(b) for a, b in combinations([ax.title.get_window_extent() for ax in panels], 2))
