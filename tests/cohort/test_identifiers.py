import pandas as pd
import pytest

from pdl1lib.cohort import normalize_id, read_immune
from pdl1lib.errors import InputError

SLIDES = "slide_id,patient_id\n" + "".join(f"s{n},K{n}\n" for n in range(1, 4))


def get_expression(cohort):
    return cohort.labels.set_index("patient_id").expression.to_dict()


def make_spelling_table(first, second):
    return f"slide_id,patient_id,y\na,{first},1\nb,{second},1\nc,other,0\n"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("AB-12", "ab_12"),
        ("AB 12", "AB12"),
        ("AB–12", "AB\u00a0\u200e12"),
        ("Ré1", "Re\u03011"),
        ("ＡＢ１２", "AB12"),
        ("TCGA-AA-0001", "tcga.aa.0001.01A.11R"),
    ],
)
def test_spellings_of_one_id_are_one_patient(label, first, second):
    assert normalize_id(first) == normalize_id(second)
    assert len(label(make_spelling_table(first, second), label_column="y").labels) == 2


@pytest.mark.parametrize(("first", "second"), [("042", "42"), ("K-07", "k7"), ("42", "42.0"), ("H24-113", "H24113")])
def test_ids_that_may_be_one_patient_need_a_key(label, first, second):
    table = make_spelling_table(first, second)
    with pytest.raises(InputError, match=f"{first}.*`similar_patient_ids`"):
        label(table, label_column="y")
    assert len(label(table, label_column="y", similar_patient_ids="merge").labels) == 2
    assert len(label(table, label_column="y", similar_patient_ids="distinct").labels) == 3


@pytest.mark.parametrize(("first", "second"), [("1-11", "11-1"), ("K10", "K1"), ("K1a", "K1b")])
def test_different_ids_stay_different(label, first, second):
    assert len(label(make_spelling_table(first, second), label_column="y").labels) == 3


def make_case_table(header):
    return f"slide_id,{header},y\n" + "".join(f"s{n},{n},{n // 2},{n // 2 % 2}\n" for n in range(8))


@pytest.mark.parametrize("header", ["case_id,subject_id", "Case,MRN", "Case ID,Donor", "case_id,PatientNo"])
def test_cases_are_grouped_by_the_coarser_id(label, header):
    assert label(make_case_table(header), label_column="y").slides.patient_id.tolist() == list("00112233")


@pytest.mark.parametrize("coarser", ["participant_id", "Patient ID"])
def test_coarser_id_may_come_from_a_patient_table(label, write, coarser):
    people = write("people.csv", f"case_id,{coarser}\n" + "".join(f"{n},u{n // 2}\n" for n in range(8)))
    cohort = label(make_case_table("case_id,x"), label_column="y", patient_tables=people)
    assert cohort.labels.patient_id.tolist() == ["u0", "u1", "u2", "u3"]


@pytest.mark.parametrize("coarser", ["subject_id", "case_id"])
def test_column_that_groups_patient_ids_needs_a_key(label, coarser):
    table = make_case_table(f"patient_id,{coarser}")
    with pytest.raises(InputError, match=f"one patient in column '{coarser}'.*`patient_column`"):
        label(table, label_column="y")
    assert len(label(table, label_column="y", patient_column=coarser).labels) == 4
    assert len(label(table, label_column="y", patient_column="patient_id").labels) == 8


def test_case_counter_and_redacted_id_are_ignored(label):
    rows = "".join(f"s{n},p{n // 3},{n % 3},redacted,{n // 3 % 2}\n" for n in range(12))
    assert len(label("slide_id,patient_id,case,mrn,y\n" + rows, label_column="y").labels) == 4


def test_table_joins_on_the_id_column_of_its_own_name(label):
    slides = make_case_table("case_id,subject_id")
    by_case = label(slides, "case_id,CD274\n0,1\n2,2\n5,3\n7,4\n")
    by_subject = label(slides, "subject_id,CD274\n0,1\n1,2\n2,3\n3,4\n6,99\n")
    assert get_expression(by_case) == get_expression(by_subject) == {"0": 1, "1": 2, "2": 3, "3": 4}


def test_empty_patient_column_falls_back_to_the_sample_column(label):
    assert get_expression(label(SLIDES, "patient,sample,CD274\n,K1,1\n,K2,2\n")) == {"K1": 1, "K2": 2}


def test_numeric_ids_match_only_their_own_kind(label):
    slides = "slide_id,patient_id\n3,1\n4,2\n5,3\n"
    rows = ",CD274\n" + "".join(f"{n},{10 * n}\n" for n in range(1, 6))
    expected = {"patient": {"1": 10, "2": 20, "3": 30}, "slide": {"1": 30, "2": 40, "3": 50}}
    with pytest.raises(InputError, match="`sample_id_kind`"):
        label(slides, "sample" + rows)
    for kind, values in expected.items():
        assert get_expression(label(slides, f"{kind}_id{rows}")) == values
        assert get_expression(label(slides, "sample" + rows, sample_id_kind=kind)) == values
    assert get_expression(label(slides, "gene,1,2,3\nCD274,10,20,30\n")) == expected["patient"]
    with pytest.raises(InputError, match="No id in"):
        label(SLIDES, "patient_id,CD274\ns1,1\ns2,2\n")


def test_leading_zeros_match_if_one_pairing_fits(label):
    slides = "slide_id,patient_id\na,008\nb,09\nc,10\n"
    assert get_expression(label(slides, "patient,CD274\n8,1\n9.0,2\n010,3\n")) == {"008": 1, "09": 2, "10": 3}
    with pytest.raises(InputError, match="'8', '08' could be '008'"):
        label(slides, "patient,CD274\n8,1\n08,5\n9,2\n10,3\n")


@pytest.mark.parametrize(
    ("expression", "pattern", "expected"),
    [
        ("patient,sample,CD274\nK1,a-tu,1\nK1,a-ctl,9\nK2,b-tu,2\nK3,c-tu,3\n", "*-TU", 1),
        ("patient,sample,CD274\nK1,a1,1\nK1,a2,2\nK2,b,2\nK3,c,3\n", "*", 1.5),
        ("patient,sample,CD274\nK1,K1-NAT,9\nK2,K2-T,2\nK3,K3-T,3\n", "*-T", None),
        ("gene,K1...2,K1...3,K2,K3\nCD274,1,9,2,3\n", ["K?", "*...2"], 1),
        ("gene,K1,K1.1,K2,K3\nCD274,1,9,2,3\n", "K?", 1),
        ("patient,sample,tissue,CD274\nK1,a,lung,1\nK1,b,lung,9\nK2,c,lung,2\nK3,d,lung,3\n", ["a", "c", "d"], 1),
    ],
)
def test_samples_of_unknown_tissue_need_a_key(label, expression, pattern, expected):
    with pytest.raises(InputError, match=r"tumour or normal.*`tumor_samples`"):
        label(SLIDES, expression)
    assert get_expression(label(SLIDES, expression, tumor_samples=pattern)).get("K1") == expected


@pytest.mark.parametrize(
    ("column", "tumor", "normal"),
    [("sample_type", "T", "N"), ("Tissue", "Primary", "non-tumoral"), ("group", "Tumour", "Normal")],
)
def test_a_column_tells_tumor_from_normal(label, column, tumor, normal):
    rows = f"K1,a,{tumor},1\nK1,b,{tumor},2\nK1,c,{normal},90\nK2,d,{tumor},3\nK3,e,{normal},90\n"
    assert get_expression(label(SLIDES, f"patient,sample,{column},CD274\n{rows}")) == {"K1": 1.5, "K2": 3}


def test_ffpe_aliquots_are_used_only_without_frozen_ones(label):
    slides = "slide_id\n" + "".join(f"TCGA-AA-000{n}-01Z-00-DX1\n" for n in range(1, 5))
    rows = {"1-01A-11R-A277-07": 1, "1-01B-04R-A277-07": 9, "2-01A": 2, "2-01Z": 9, "3-01C-02R-A22O-07": 3}
    expression = "sample,is_ffpe,CD274\n" + "".join(f"TCGA-AA-000{name},,{value}\n" for name, value in rows.items())
    expression += "TCGA-AA-0004-01A,FALSE,4\nTCGA-AA-0004-01B,TRUE,9\n"
    assert label(slides, expression).labels.expression.tolist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="tumour or normal"):
        label(slides, "gene,TCGA.AA.0001,TCGA.AA.0001.1,TCGA.AA.0002\nCD274,1,9,2\n")


def test_immune_tables_follow_the_same_rule(write):
    ids = [f"K{n}" for n in range(12)]
    rows = "".join(f"{name},{name}{kind},{n + 50 * (kind == 'y')}\n" for n, name in enumerate(ids) for kind in "xy")
    with pytest.raises(InputError, match="tumour or normal"):
        read_immune(
            [write("i.csv", "patient,sample,B cells\n" + rows)], pd.DataFrame({"slide_id": ids, "patient_id": ids})
        )


def test_slides_named_as_tumor_normal_pairs_need_a_key(label):
    table = "slide_id,patient_id,y\nK1_T,K1,1\nK1_N,K1,1\nK2_N,K2,0\n"
    with pytest.raises(InputError, match=r"'K1_N' are named like.*`tumor_samples`"):
        label(table, label_column="y")
    assert label(table, label_column="y", tumor_samples="*_T").slides.slide_id.tolist() == ["K1_T", "K2_N"]
