import numpy as np
import pandas as pd
import pytest

from pdl1lib import ihc
from pdl1lib.analysis.pairs import MeasuredPair, build_pair_table, compare_pairs, read_pairs, register_pairs
from pdl1lib.errors import InputError
from pdl1lib.params.tiling import Tiling
from pdl1lib.simulate import planted_share, simulate_pair
from pdl1lib.slides import lay_grid, open_slide


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return simulate_pair(tmp_path_factory.mktemp("pairs"), seed=1, tiles=70)


@pytest.fixture(scope="module")
def study(simulated):
    """One good pair, and one for each way in which a row can go wrong."""
    folder = simulated.he.parent
    points = np.array([[0.3, 0.3], [0.7, 0.3], [0.5, 0.5], [0.3, 0.7], [0.7, 0.7], [0.5, 0.35]])
    with open_slide(simulated.he) as slide:
        points *= slide.dimensions
    both = np.c_[points, simulated.map_points(points)]
    pd.DataFrame(both, columns=["ihc_x", "ihc_y", "he_x", "he_y"]).to_csv(folder / "swapped.csv", index=False)
    both[:2, 2:] = both[3:5, 2:][::-1]
    pd.DataFrame(both, columns=["he_x", "he_y", "ihc_x", "ihc_y"]).to_csv(folder / "wrong.csv", index=False)
    (folder / "copy.svs").write_bytes(simulated.ihc.read_bytes())
    (folder / "pairs.csv").write_text(
        "pair_id,he,ihc,ihc_mpp,landmarks\n"
        "007,pair-he.svs,pair-ihc.svs,,\n"
        "lost,pair-he.svs,absent.svs,,\n"
        "swapped,pair-ihc.svs,pair-he.svs,1,swapped.csv\n"
        "wrong,pair-he.svs,copy.svs,,wrong.csv\n"
    )
    pairs = read_pairs(folder / "pairs.csv")
    return pairs, register_pairs(pairs)


def test_each_bad_pair_gets_its_reason_and_stops_no_other(study):
    table = build_pair_table(*study).set_index("pair_id")
    assert table["status"].to_dict() == {
        "007": "ok",
        "lost": "could not be read",
        "swapped": "not an H&E and a DAB section",
        "wrong": "did not register",
    }
    assert "absent.svs" in table.loc["lost", "detail"]
    assert table["flags"].str.contains("microns per pixel").tolist() == [False, False, True, False]
    assert table["evidence"].notna().tolist() == [True, False, True, True]


def test_dab_is_found_under_the_planted_tiles(simulated, study):
    pairs, registered = study
    fit = registered[0].registration
    with open_slide(simulated.he) as he_slide, open_slide(simulated.ihc) as ihc_slide:
        grid, stains = lay_grid(he_slide, Tiling()), ihc.map_stains(ihc_slide)
    patches = ihc.measure_patches(grid, fit, stains)
    centres = patches[["x", "y"]].to_numpy()
    assert np.median(np.linalg.norm(fit.map_points(centres) - simulated.map_points(centres), axis=1)) < 10
    patches["probability"] = planted_share(simulated.he, grid.coords, grid.size_level0)
    compared = compare_pairs([MeasuredPair(pairs[0], fit, grid, patches, stains.background_color)], seed=0)
    table = build_pair_table(pairs, registered, compared)
    assert table["r"][0] > 0.8 and table["p"][0] < 0.01
    assert table["r"][1:].isna().all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pair_id,he,slide\na,x.svs,y.svs\n", "no column 'ihc'"),
        ("pair_id,he,ihc\na,x.svs,y.svs\nb,z.svs,\nc,v.svs,w.svs\n", "row 2: every pair needs"),
        ("pair_id,he,ihc\na,x.svs,y.svs\na,v.svs,w.svs\n", "repeats the pair 'a'"),
        ("pair_id,he,ihc\na,x.svs,y.svs\nb,./x.svs,y.svs\n", "repeats the pair 'b'"),
        ("pair_id,he,ihc,he_mpp\na,x.svs,y.svs,20x\n", "'20x' is not a number"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path / "pairs.csv")


def test_real_ihc_fragments_are_all_mapped(real_data):
    with open_slide(real_data / "slides" / "luna-1065626-ihc.svs") as slide:
        stains = ihc.map_stains(slide)

    def dab_around(x, y):
        column, row = ((np.array([x, y]) - stains.origin) / stains.downsample).astype(int)
        return stains.densities[row - 1 : row + 2, column - 1 : column + 2, 1].mean()

    fragments = [(2950, 1900), (4400, 6850), (5000, 6400), (5350, 6550), (7300, 7200), (8200, 7500)]
    assert all(np.isfinite(dab_around(x, y)) for x, y in fragments)
    assert np.isnan(dab_around(6200, 4000))
    assert dab_around(5485, 6460) > 3 * dab_around(4950, 6350)  # brown membranes, and blue cells
