import io
import shutil

import nbformat
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbconvert import HTMLExporter
from PIL import Image

from pdl1lib.figures.viewer import FRAME, build_slide_viewer, show_page
from pdl1lib.slides import Thumbnail

MARKUP = '</title></script><b id="markup">$$x$$ & "y"</b>'
TISSUE, DETAIL, HOT = (230, 150, 200), (0, 200, 0), (103, 0, 31)
LEFT_OF_COLOR_BAR = {"x": 0, "y": 0, "width": int(FRAME[0]) + 15, "height": 700}
THUMBNAIL = Thumbnail(np.full((300, 400, 3), TISSUE, np.uint8), (1000, 2000), 16, 8)


@pytest.fixture(scope="module")
def viewer():
    """A hot square in the top left of the slide, and a green tile at its centre."""
    heatmap = np.full((300, 400), np.nan)
    heatmap[30:90, 40:100] = 1
    tile = (1000 + 190 * 16, 2000 + 140 * 16, 320, np.full((256, 256, 3), DETAIL, np.uint8))
    return build_slide_viewer(THUMBNAIL, heatmap, MARKUP, "RdBu_r", [tile], MARKUP)


@pytest.fixture
def tab():
    """A browser tab in which every request is recorded and none is sent."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.requested, page.errors = [], []
        page.route("**/*", lambda route: (page.requested.append(route.request.url), route.abort()))
        page.on("pageerror", lambda error: page.errors.append(error))
        yield page


def wait_for_color_box(tab, color, predicate=lambda box: box is not None):
    """Left, top, width and height on screen of a colour, once it is drawn as expected."""
    for _ in range(100):
        pixels = np.asarray(Image.open(io.BytesIO(tab.screenshot(clip=LEFT_OF_COLOR_BAR))).convert("RGB"), int)
        found = np.abs(pixels - color).max(axis=2) < 8
        columns, rows = (np.flatnonzero(found.sum(axis=axis) > 22) for axis in (0, 1))
        box = None
        if len(columns) and len(rows):
            box = np.array([columns[0], rows[0], np.ptp(columns) + 1, np.ptp(rows) + 1])
        if predicate(box):
            return box
        tab.wait_for_timeout(100)
    pytest.fail(f"The colour {color} was last seen at {box}.")


def test_page_is_small_and_escapes_markup(viewer):
    assert len(viewer) < 2_000_000
    assert '<b id="markup">' not in viewer
    assert "<script src" not in viewer


@pytest.mark.parametrize("heatmap", [np.zeros((3, 4)), np.full((300, 400), 50.0)])
def test_invalid_heatmap_is_refused(heatmap):
    with pytest.raises(ValueError, match="heatmap"):
        build_slide_viewer(THUMBNAIL, heatmap, "Probability", "RdBu_r")


@pytest.mark.slow
def test_layers_line_up_and_the_controls_work_offline(viewer, tab):
    tab.set_content(viewer)
    half_hot = np.add(TISSUE, HOT) / 2
    left, top, width, height = wait_for_color_box(tab, TISSUE)
    assert width / height == pytest.approx(4 / 3, abs=0.01)
    scale = width / 400
    hot = wait_for_color_box(tab, half_hot)
    assert hot == pytest.approx(np.array([40, 30, 60, 60]) * scale + [left, top, 0, 0], abs=3)
    tile = wait_for_color_box(tab, DETAIL)
    assert tile == pytest.approx(np.array([190, 140, 20, 20]) * scale + [left, top, 0, 0], abs=4)

    tab.get_by_role("checkbox").click()
    wait_for_color_box(tab, half_hot, predicate=lambda box: box is None)
    tab.get_by_role("checkbox").click()
    tab.get_by_role("slider").press("End")
    assert wait_for_color_box(tab, HOT)[:2] == pytest.approx(hot[:2], abs=2)

    tab.mouse.move(left + width / 2, top + height / 2)
    for _ in range(6):
        tab.mouse.wheel(0, -150)
    wait_for_color_box(tab, DETAIL, predicate=lambda box: box is not None and box[2] > 2 * tile[2])
    tab.wait_for_timeout(500)
    zoomed = wait_for_color_box(tab, DETAIL)
    assert zoomed[2] == pytest.approx(zoomed[3], abs=2)
    tab.mouse.down()
    tab.mouse.move(left + width / 2 + 80, top + height / 2, steps=4)
    tab.mouse.up()
    wait_for_color_box(tab, DETAIL, predicate=lambda box: box is not None and box[0] > zoomed[0] + 40)

    assert tab.locator("h1").inner_text() == MARKUP
    assert (tab.requested, tab.errors) == ([], [])


@pytest.mark.slow
def test_page_is_drawn_in_an_exported_notebook(viewer, tab):
    InteractiveShell.instance()
    with capture_output() as captured:
        show_page(viewer)
    InteractiveShell.clear_instance()
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", captured.outputs[0].data)])
    tab.set_content(HTMLExporter().from_notebook_node(nbformat.v4.new_notebook(cells=[cell]))[0])
    assert wait_for_color_box(tab, DETAIL)[2] > 22
