import json
import re

import pytest
from notebook_runner import ROOT

from pdl1lib.errors import InputError
from pdl1lib.run.kernel import load_notebook_params
from pdl1lib.run.parameters_cell import read_cell_values
from pdl1lib.run.params_files import load_params, parse_override
from pdl1lib.run.params_reference import render_reference
from pdl1lib.run.schema import Params

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def write_params(directory, text, name="study.yaml"):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(text)
    return directory / name


def test_milts_settings_are_not_silently_ignored(tmp_path):
    file = write_params(tmp_path, "milts: {epochs: 4}")
    with pytest.raises(InputError, match="Add `method: milts`"):
        load_params(file)
    assert load_params(file, {"method": "ridge"}).milts.epochs == 4


def test_paths_start_at_the_file_that_names_them(tmp_path, monkeypatch):
    write_params(
        tmp_path / "base", "slides: s.csv\nout: theirs\nmethod: milts\nmilts: {epochs: 3, batch: 8}", "base.yaml"
    )
    file = write_params(tmp_path / "params", "extends: ../base/base.yaml\nexpression: e.tsv\nmilts: {epochs: 4}")
    monkeypatch.chdir(tmp_path)
    params = load_params(file, {"ihc_pairs": "p.csv", "milts.ema": 0.5})
    assert params.slides == tmp_path / "base/s.csv"
    assert params.expression == tmp_path / "params/e.tsv"
    assert params.ihc_pairs == tmp_path / "p.csv"
    assert params.out == tmp_path / "runs/study"
    assert (params.milts.epochs, params.milts.batch, params.milts.ema) == (4, 8, 0.5)


@pytest.mark.parametrize(
    "text, message",
    [
        ("treshold: median", "Did you mean `threshold`"),
        ("milts: {epoch: 3}", "Did you mean `milts.epochs`"),
        ("consistency: 3", "Did you mean `milts.consistency`"),
        ("threshold: mediann", "`threshold`: Input should be"),
        ("threshold: 1,5", "`threshold`"),
        ("threshold: yes", "`threshold`"),
        ("milts: {epochs: true}", "`milts.epochs`"),
        ("milts: {epochs: 2.5}", "`milts.epochs`"),
        ("seed: 1\nseed: 2", "given twice"),
        ("positive: >= 1", "put quotes around"),
        ("extends: study.yaml", "extends itself"),
        ("- a list", "key: value"),
    ],
)
def test_an_invalid_file_raises_an_error_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_params(write_params(tmp_path, text))


def make_alias_chain(level_count, width):
    lines = [f"k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, level_count)]
    return "\n".join(["k0: &a0 x", *lines])


@pytest.mark.parametrize(
    "text, message",
    [
        (make_alias_chain(12, 7), "50,000 values"),
        (make_alias_chain(30, 1), "20 levels of nesting"),
        ("k0: &a0 {x: 1}\n" + "".join(f"k{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)), "limit"),
        (f"name: &a {'x' * 10_000}\nimmune: [{'*a, ' * 200}]", "1,048,576 characters"),
        ("where: &a {site: *a}", "alias inside its own anchor"),
        ("where: " + "[" * 3000, "20 levels of nesting"),
        ("".join(f"k{n}: 1\n" for n in range(9000)), "2,000 keys"),
        ("? [a]\n: 1", "a key must be text"),
        ("seed: !!int one", "not valid YAML"),
        ("seed: !!bool maybe", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_past_a_limit_is_refused_in_a_file_and_after_p(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_params(write_params(tmp_path, text))
    with pytest.raises(InputError, match=message):
        parse_override(text)


def test_other_limits(tmp_path):
    for index in range(17):
        file = write_params(tmp_path, f"extends: {index - 1}.yaml" if index else "seed: 3", f"{index}.yaml")
    assert load_params(tmp_path / "15.yaml").seed == 3
    with pytest.raises(InputError, match="limit of 16 files"):
        load_params(file)
    with pytest.raises(InputError, match="20 levels of nesting"):
        load_params(None, {".".join("a" * 5000): 1})
    with pytest.raises(InputError, match="and 90 more"):
        load_params(None, {f"k{index}": 1 for index in range(100)})
    for text in ("extends: " + "x" * 300, 'extends: "a\\0b"', "slides: ~no-such-user/a", "slides: " + "a/" * 3000):
        with pytest.raises(InputError):
            load_params(write_params(tmp_path, text))


def test_aliases_merge_keys_and_long_lists_are_accepted(tmp_path):
    patients = [f"P{index}" for index in range(5000)]
    text = f"where: &w {{patient_id: {patients}}}\nexternal:\n- &e {{name: a, where: *w}}\n- {{<<: *e, name: b}}"
    cohorts = load_params(write_params(tmp_path, text)).external
    assert [(cohort.name, cohort.where) for cohort in cohorts] == [(name, {"patient_id": patients}) for name in "ab"]


def test_the_schema_and_not_yaml_decides_value_types(tmp_path):
    text = "name: 2024\nseed: 010\nmethod: milts\nmilts: {learning_rate: 1e-3}\nwhere: {site: [01, NO], batch: 1.10}"
    params = load_params(write_params(tmp_path, text + "\nlabel_column: status\npositive: yes"))
    assert (params.name, params.seed, params.milts.learning_rate, params.positive) == ("2024", 10, 0.001, "yes")
    assert params.where == {"site": ["01", "NO"], "batch": ["1.10"]}
    assert parse_override(">= 1") == ">= 1"


@pytest.mark.parametrize("file", sorted((ROOT / "params").rglob("*.yaml")), ids=lambda file: file.stem)
def test_shipped_params_are_valid(file):
    assert load_params(file).name


def test_one_params_file_keeps_the_papers_values():
    milts = load_params(ROOT / "params/coad_paper.yaml").milts
    assert (milts.consistency, milts.consistency_ramp, milts.epochs, milts.batch, milts.ema) == (100, 0, 30, 512, 0.99)
    assert (milts.learning_rate, milts.min_learning_rate, milts.cycles, milts.trim) == (1e-2, 1e-4, 2, True)


def test_a_parameters_cell_may_use_helper_variables_or_omit_params_file(tmp_path):
    namespace = {"In": []}
    for cell, expected_seed in (
        (f"params_file = None\nroot = {str(tmp_path)!r}\nslides = root + '/s.csv'\n_note = 1", 0),
        (f"slides = {str(tmp_path / 's.csv')!r}\nseed = 4", 4),
    ):
        namespace["In"] += ["a syntax error", cell, "run = open_run('01_tiling', globals())"]
        exec(cell, namespace)
        params, _ = load_notebook_params(read_cell_values(namespace))
        assert (params.slides, params.seed) == (tmp_path / "s.csv", expected_seed)


def test_a_misspelt_papermill_parameter_stops_the_notebook():
    namespace = {"params_file": str(ROOT / "params/demo.yaml"), "sead": 1, "In": ["# Parameters\nsead = 1\n"]}
    with pytest.raises(InputError, match="Did you mean `seed`"):
        load_notebook_params(read_cell_values(namespace))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_clean_and_document_the_parameters_that_they_show(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    source = "".join(cells[0]["source"])
    assert cells[0]["metadata"]["tags"] == ["parameters"]
    keys = [re.fullmatch(r"(\w+) = None  # .+", line)[1] for line in source.splitlines() if not line.startswith("#")]
    assert keys[:2] == ["params_file", "name"] and set(keys[1:]) <= set(Params.model_fields) and len(keys) <= 14
    assert not any(cell["outputs"] for cell in cells)


def test_the_parameter_reference_is_current():
    assert (ROOT / "docs/parameters.md").read_text(encoding="utf-8") == render_reference(), "run `make docs`"
