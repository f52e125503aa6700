import pytest

from pdl1lib.errors import InputError

PATIENTS = [f"TCGA-AA-000{number}" for number in range(1, 7)]
SLIDES = "slide_id\n" + "".join(f"{patient}-01Z-00-DX1\n" for patient in PATIENTS)
SAMPLES = "\t".join(f"{patient}-01" for patient in PATIENTS)
VALUES = "1\t2\t3\t4\t5\t6"


def make_expression_table(values=range(1, 7), header="sample\tCD274", suffix="-01"):
    return header + "\n" + "".join(f"{p}{suffix}\t{v}\n" for p, v in zip(PATIENTS, values, strict=True))


def make_score_table(*cells):
    return "slide_id;patient_id;TPS\n" + "".join(f"s{i};p{i};{cell}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    "expression",
    [
        make_expression_table(),
        make_expression_table(header="\tcd274", suffix="").replace("-", "."),
        make_expression_table(header="Sample ID\tENSG00000120217.14", suffix="-01A-11R-A29S-07"),
        f"Hugo_Symbol\tEntrez_Gene_Id\t{SAMPLES}\nCD27\t939\t{VALUES[::-1]}\nCD274\t29126\t{VALUES}\n",
        f"Ensembl_ID\t{SAMPLES}\nENSG00000120217.13\t{VALUES}\nENSG00000000003.1\t{VALUES[::-1]}\n",
        f"gene_id\t{SAMPLES}\nCD274|29126\t{VALUES}\n",
        f"{SAMPLES}\tgene\tnote\n{VALUES}\tCD274\tchecked\n{VALUES[::-1]}\tCD8A\tno\n",
        make_expression_table() + "TCGA-AA-0001-01\t1.0\nTotal\t#DIV/0!\n",
        f"{SAMPLES}\nCD274\t{VALUES}\nCD8A\t{VALUES[::-1]}\n",
        f"#1.2\n1\t6\nName\tDescription\t{SAMPLES}\nENSG00000120217\tCD274\t{VALUES}\n",
    ],
)
def test_every_layout_gives_the_same_labels(label, expression):
    labels = label(SLIDES, expression).labels
    assert labels.expression.tolist() == [1, 2, 3, 4, 5, 6]
    assert labels.label.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("threshold", "rule", "cutoff", "high"),
    [("median", "median", 3.5, 3), ("quartile", "quartile", 4.75, 2), (5, "number", 5, 1)],
)
def test_thresholds(label, threshold, rule, cutoff, high):
    cohort = label(SLIDES, make_expression_table(), threshold=threshold)
    assert (cohort.labelling["rule"], cohort.labelling["cutoff"], cohort.labels.label.sum()) == (
        rule,
        cutoff,
        high,
    )


def test_a_patient_has_the_mean_of_the_primary_else_the_metastasis(label):
    rows = {
        "1-01A": 1,
        "1-01B": 3,
        "1-06": 50,
        "1-11": 90,
        "2-06": 7,
        "2-11": 90,
        "3-11": 90,
        "4-01": "NA",
        "9-01": 99,
    }
    cohort = label(SLIDES, "sample,CD274\n" + "".join(f"TCGA-AA-000{s},{v}\n" for s, v in rows.items()))
    assert cohort.labels.expression.tolist() == [2, 7]
    assert cohort.flow.patients_dropped.tolist() == [0, 2, 2]
    assert cohort.flow.slides.tolist() == [6, 4, 2]


def test_ids_match_exactly_or_unambiguously(label):
    slides = "slide_id,patient_id\na,007\nb,7\nc,p1\nd,P1\ne,01-x\nf,q\n"
    cohort = label(slides, "gene,7,p1,X01.x,f\nCD274,1,2,3,4\n", similar_patient_ids="distinct")
    assert cohort.labels.set_index("patient_id").expression.to_dict() == {"7": 1, "p1": 2, "01-x": 3, "q": 4}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (make_expression_table() + "TCGA-AA-0001-01\t9\n", "'TCGA-AA-0001-01' different values"),
        (make_expression_table(header="sample\tCD27"), "no row or column for CD274"),
        (make_expression_table([1, 2, 3, 4, 5, "high"]), "'high' is not a number"),
        (make_expression_table([0] * 6), "Both classes are needed"),
        ("sample\tCD274\nx\t1\n", "No id in"),
        (f"gene\t{SAMPLES}\nCD274\t{VALUES}\nCD274\t{VALUES[::-1]}\n", "2 different rows"),
    ],
)
def test_bad_expression_is_refused(label, expression, message):
    with pytest.raises(InputError, match=message):
        label(SLIDES, expression)


@pytest.mark.parametrize(
    ("cells", "positive", "labels"),
    [
        (["<1%", "1-49%", "50%", "0", "0,5%"], ">= 1", [0, 1, 1, 0, 0]),
        (["<1%", "1-49%", ">=50%", "not done"], "≥50%", [0, 0, 1]),
        (["MSI-H", "mss", "MSI-L", "msi-h"], "MSI-H", [1, 0, 0, 1]),
        (["Positive", "negative", "Equivocal", ""], None, [1, 0]),
        (["1.0", "0"], 1, [1, 0]),
        (["Yes", "No"], True, [1, 0]),
    ],
)
def test_labels_from_a_column(label, cells, positive, labels):
    cohort = label(make_score_table(*cells), label_column="tps", positive=positive)
    assert cohort.labels.label.tolist() == labels
    assert label(make_score_table(*cells), saved_labelling=cohort.labelling).labels.label.tolist() == labels


@pytest.mark.parametrize(
    ("slides", "positive", "message"),
    [
        (make_score_table("<1%", "1-49%"), ">= 10", "'1-49%' spans the cut-off"),
        (make_score_table("<1%", "1-49%"), "> 1", "'1-49%' spans the cut-off"),
        (make_score_table("0", "1", "50"), 1, "holds scores"),
        (make_score_table("positive", "postive", "negative"), "positive", "meaning of 'postive' is not known"),
        (make_score_table("a", "b"), None, "Set `positive`"),
        (make_score_table("0", "5") + "s9;p0;5\n", ">= 1", "'p0' both positive and negative"),
    ],
)
def test_ambiguous_labels_are_refused(label, slides, positive, message):
    with pytest.raises(InputError, match=message):
        label(slides, label_column="TPS", positive=positive)
