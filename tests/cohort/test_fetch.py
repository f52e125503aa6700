import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
from cohort.loopback_gdc import LoopbackGdc

from pdl1lib.cohort import label_patients, read_slides
from pdl1lib.cohort.fetch import fetch
from pdl1lib.errors import InputError
from pdl1lib.files import read_json
from pdl1lib.params.cohort import CohortParams

SOURCES = Path(__file__).parents[2] / "data_manifests" / "table_sources.csv"
PATIENTS = 6


@pytest.fixture
def gdc(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with LoopbackGdc(PATIENTS) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def params(gdc, tmp_path):
    return CohortParams(
        cancer_type="BRCA",
        preparation="frozen",
        slides=tmp_path / "slides.csv",
        expression=tmp_path / "expression.csv",
        slide_folder=tmp_path / "slides",
        fetch={"api": gdc.address, "wait_s": 0, "attempts": 4, "sources": SOURCES},
    )


def load_cohort(params):
    return label_patients(params, read_slides(params))


def assert_complete(params, gdc):
    cohort = load_cohort(params)
    assert cohort.labels.expression.tolist() == [n + 0.5 for n in range(PATIENTS)]
    contents = [Path(path).read_bytes() for path in cohort.slides.path]
    assert contents == [gdc.contents[f"frozen-{n}"] for n in range(PATIENTS)]


def list_download_requests(gdc, kind=""):
    return [request for request in gdc.requests if request[0].startswith(f"/data/{kind}")]


def test_fetch_gives_a_cohort_and_downloads_only_what_it_needs_once(params, gdc, tmp_path, capsys):
    fetch(params)
    assert f"6 slides, 0 already here: {6 * 4.5:.1f}kB to download" in capsys.readouterr().out
    fetch(params)
    assert_complete(params, gdc)
    assert len(list_download_requests(gdc)) == 2 * PATIENTS
    assert read_json(tmp_path / "slides.fetch.json")["release"] == "Data Release 1.0"


@pytest.mark.parametrize(
    ("path", "faults"),
    [
        ("/status", [503]),
        ("/files", [429, "empty", None, "no hits", "cut", 502]),
        ("/data/frozen-1", [429, 500, "empty"]),
        ("/data/frozen-1", ["cut", "no range"]),
        ("/data/frozen-1", ["cut", 416]),
        ("/data/rna-1", ["corrupt"]),
    ],
)
def test_transient_faults_are_retried(params, gdc, path, faults):
    gdc.faults[path] += faults
    fetch(params)
    assert_complete(params, gdc)
    assert not gdc.faults[path]


def test_a_persistent_fault_fails_one_file_and_the_next_run_resumes(params, gdc):
    gdc.faults["/data/frozen-1"] += ["cut"] * 4
    gdc.faults["/data/frozen-2"] += ["corrupt"] * 4
    with pytest.raises(InputError, match=r"(?s)2 of 6 slides failed.*md5"):
        fetch(params)
    assert len(list(params.slide_folder.rglob("*.svs"))) == PATIENTS - 2
    fetch(params)
    assert_complete(params, gdc)
    assert list_download_requests(gdc, "frozen-1")[-1][1] == "bytes=4000-"


def test_manifest_only_and_a_limit_on_patients(params, gdc):
    fetch(params, patients=3)
    assert (
        len(list_download_requests(gdc, "frozen"))
        == len(list_download_requests(gdc, "rna"))
        == len(load_cohort(params).labels)
        == 3
    )
    fetch(params, manifest_only=True)
    assert (len(list_download_requests(gdc, "frozen")), len(load_cohort(params).labels)) == (3, PATIENTS)


def test_slides_from_gdc_client_are_used_in_place_and_never_replaced(params, gdc, write):
    write("slides/frozen-0/TCGA-AA-0000-01A-01-TS1.F00D.svs", gdc.contents["frozen-0"])
    flat = write("slides/TCGA-AA-0001-01A-01-TS1.F00D.svs", gdc.contents["frozen-1"])
    fetch(params)
    assert_complete(params, gdc)
    assert len(list_download_requests(gdc, "frozen")) == PATIENTS - 2
    flat.write_text("damaged")
    with pytest.raises(InputError, match="fails the GDC's md5"):
        fetch(params)
    assert flat.read_text() == "damaged"


def test_refusals_come_before_any_download(params, gdc, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"lists 0 slides.*TCGA-COLON"):
        fetch(params.model_copy(update={"cancer_type": "colon"}))
    with filelock.FileLock(tmp_path / ".slides.csv.lock"), pytest.raises(InputError, match="Another"):
        fetch(params)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"has 1\.00kB free"):
        fetch(params)
    params.expression.write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        fetch(params)
    assert (list_download_requests(gdc), params.expression.read_text()) == ([], "mine")


def test_published_tables_are_fetched_or_cited(params, gdc, tmp_path, capsys):
    receptors = tmp_path / "nationwidechildrens.org_clinical_patient_brca.txt"
    mutations = tmp_path / "mutation-load_updated.txt"
    tables = {"patient_tables": [receptors], "clinical": [mutations], "immune": [tmp_path / "own.csv"]}
    params = params.model_copy(update={"cancer_type": "TNBC", **tables})
    with pytest.raises(InputError, match=r"clinical_patient_brca.*`patient_tables`"):
        fetch(params)

    her2 = [
        "Negative\t[Not Evaluated]",
        "Equivocal\tNegative",
        "Negative\tPositive",
        "Equivocal\t[Not Evaluated]",
    ]
    gdc.contents["8162d394-8b64-4da2-9f5b-d164c54b9608"] = (
        "bcr_patient_barcode\ter_status_by_ihc\tpr_status_by_ihc\ther2_status_by_ihc\ther2_fish_status\n"
        + "\t".join(["CDE_ID:1"] * 5)
        + "".join(f"\nTCGA-AA-000{n}\tNegative\tNegative\t{status}" for n, status in enumerate(her2))
    ).encode()
    gdc.contents["ff3f962c-3573-44ae-a8f4-e5ac0aea64b6"] = b"<html>\n<p>Maintenance</p>\n</html>"
    fetch(params)
    assert load_cohort(params).labels.patient_id.tolist() == ["TCGA-AA-0000", "TCGA-AA-0001"]
    assert len(list_download_requests(gdc, "frozen")) == 2
    said = capsys.readouterr().out
    assert not mutations.exists()
    assert all(part in said for part in ("Thorsson", mutations.name, "`clinical`", "own.csv", "`immune`"))
