import pytest

from pdl1lib.cohort import list_slide_files, read_slides
from pdl1lib.errors import InputError
from pdl1lib.files import fingerprint_path
from pdl1lib.ihc.tps.cohort import read_tps_slides
from pdl1lib.params.cohort import CohortSource


@pytest.fixture
def read(write):
    return lambda text, **settings: read_slides(CohortSource(slides=write("slides.csv", text), **settings))


def test_ids_stay_text_and_paths_start_at_the_table(read, tmp_path):
    slides = read(
        "Slide ID;Patient;Path;MPP;Stain\n7;7;b\\7.svs;;HE\n007;007;a.1.svs;0,25;HE\n", similar_patient_ids="distinct"
    )
    assert slides.slide_id.tolist() == slides.patient_id.tolist() == ["007", "7"]
    assert slides.path.tolist() == [str(tmp_path / "a.1.svs"), str(tmp_path / "b" / "7.svs")]
    assert slides.mpp.fillna(0).tolist() == [0.25, 0]
    assert slides.Stain.tolist() == ["HE", "HE"]


def test_slides_are_found_by_name_as_clam_stamp_and_gdc_client_leave_them(read, write, tmp_path):
    files = ["wsi/uuid/TCGA-AA-0001-01Z-00-DX1.F00D.svs", "wsi/a.1.ndpi", "wsi/b.svs", "wsi/c.mrxs"]
    for name in [*files, "wsi/b.png", "wsi/c/Slidedat.ini"]:
        write(name, "")
    table = "case_id,slide_id\np,TCGA-AA-0001-01Z-00-DX1\np,a.1\np,b.svs\np,c\np,d\n"
    assert read(table, slide_folder=tmp_path / "wsi").path.tolist() == [
        *(str(tmp_path / f) for f in files),
        "",
    ]


@pytest.mark.parametrize("suffix", [".avs", ".jp2", ".webp", ".hdf5"])
def test_every_readable_format_is_found_by_id(read, write, tmp_path, suffix):
    write(f"a{suffix}", "")
    assert read("patient,slide_id\np,a\n").path.tolist() == [str(tmp_path / f"a{suffix}")]
    assert read(f"patient,filename\np,a{suffix}\n").slide_id.tolist() == ["a"]


def test_one_stem_with_two_extensions_is_two_slides_or_an_error(read, write):
    write("a.svs", ""), write("a.ndpi", "")
    assert read("patient,filename\np,a.svs\np,a.ndpi\np,b.2.svs\n").slide_id.tolist() == [
        "a.ndpi",
        "a.svs",
        "b.2",
    ]
    with pytest.raises(InputError, match="could be any of"):
        read("patient,slide_id\np,a\n")
    with pytest.raises(InputError, match="share a file"):
        read("patient,slide_id,path\np,1,a.svs\nq,2,./a.svs\n")


@pytest.mark.parametrize("directory", [None, "wsi"])
def test_a_slide_added_later_is_detected(write, tmp_path, directory):
    source = CohortSource(
        slides=write("s.csv", "patient,slide_id\np,a\n"), slide_folder=directory and tmp_path / directory
    )
    watched = list_slide_files(source, read_slides(source))
    before = list(map(fingerprint_path, watched))
    write("wsi/uuid/a.svs" if directory else "a.svs", "")
    assert list(map(fingerprint_path, watched)) != before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,patient\na,p\n", "no column 'slide_id'"),
        ("slide_id,path\na,a.svs\n", "no column 'patient_id'"),
        ("slide_id,patient\na,p\nb,\n", "empty for 'b'"),
        ("slide_id,patient\na,p\na,q\n", "'a' is on rows that differ"),
        ("slide_id,patient\nTCGA-AA-0001-01Z,TCGA-AA-0002\n", "contradicts the barcode"),
        ("slide_id,patient,mpp\na,p,0\n", "above 0"),
    ],
)
def test_a_bad_slide_table_is_refused(read, text, message):
    with pytest.raises(InputError, match=f"slides.csv.*{message}"):
        read(text)


def test_each_exclusion_has_its_reason(read, write):
    names = [
        "1-01A-01-TS1",
        "1-01Z-00-DX1",
        "1-11A-01-TS1",
        "2-01A-01-TS1",
        "3-01A-01-TS1",
        "4-01A-01-TS1",
        "5-01A-01-TS1",
    ]
    patients = write(
        "p.csv",
        "PATIENT,type,ER,PR,HER2,sex\nTCGA-NA-0001,BRCA,Negative,negative,Negative,F\n"
        "TCGA-NA-0002,BRCA,Negative,Negative,Equivocal,F\nTCGA-NA-0003,COAD,,,,F\n"
        "TCGA-NA-0005,BRCA,Negative,Negative,Negative,M\n",
    )
    table = "slide_id\n" + "".join(f"TCGA-NA-000{name}\n" for name in names)
    slides = read(table, patient_tables=patients, cancer_type="TNBC", preparation="frozen", where={"Sex": "f"})
    assert slides.excluded.tolist() == [
        "",
        "other preparation",
        "normal tissue",
        "not triple negative",
        "other cancer type",
        "no cancer type",
        "Sex is not f",
    ]
    assert set(slides.site) == {"NA"}
    with pytest.raises(InputError, match="does not say which patients have COAD"):
        read(table, cancer_type="COAD")


def test_normal_tissue_is_known_by_its_column_too(read):
    slides = read("Case_ID,Slide_ID,Specimen_Type\nC,a,tumor_tissue\nC,b,normal_tissue\nC,c,Abnormal\n")
    assert slides.excluded.tolist() == ["", "normal tissue", ""]


def test_exclusion_reason_does_not_list_private_values(read):
    slides = read("slide_id,patient_id\na,Okafor\nb,Lindqvist\n", where={"patient_id": "Okafor"})
    assert slides.excluded.tolist() == ["", "patient_id is not listed in `where`"]


def test_tps_slide_table_takes_the_table_keys(write):
    path = write("tps.csv", "slide_id,patient_id,tps\na,01,5\nb,1,60\n")
    source = CohortSource(similar_patient_ids="merge", where={"absent": "x"})
    assert read_tps_slides(path, source).patient_id.tolist() == ["01", "01"]
