import gzip
import math
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdl1lib.cohort import find_column, parse_barcode, parse_numbers, parse_score_ranges, read_table, tables
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortSource

CLEAN = "id,site,value\n007,Zürich,1.5\n7,Köln,[Not Available]\n"
FILE = Path("t.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CLEAN),
        ("t.csv", CLEAN.replace(",", "\t")),
        ("t.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("t.csv", CLEAN.encode("utf-8-sig")),
        ("t.txt", CLEAN.replace(",", "\t").encode("utf-16")),
        ("t.csv", CLEAN.replace("\n", "\r\n").encode("cp1252")),
        ("t.csv", CLEAN.replace("\n", "\r")),
        ("t.csv.gz", gzip.compress(CLEAN.encode())),
        ("t.csv", CLEAN.replace(",", " , ")),
        ("t.csv", CLEAN.replace("\n", ",,\n,,,,\n\n")),
        ("t.csv", "Cohort export,,\nMade on,Monday,\n\n" + CLEAN),
        ("t.csv", "#Identifier,Site,Value\n#STRING,STRING,NUMBER\n" + CLEAN),
        ("t.csv", "#" + CLEAN),
        ("t.csv", CLEAN + "id,site,value\n"),
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(write, name, content):
    table = read_table(write(name, content))
    assert list(table.columns) == ["id", "site", "value"]
    assert list(table.id) == ["007", "7"]
    assert list(table.site) == ["Zürich", "Köln"]
    assert parse_numbers(table.value, FILE).fillna(-1).tolist() == [1.5, -1]


def test_xlsx_gives_cells_as_the_user_saw_them(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Title"], [], ["id", "tps", "x"], [7, 0.07, 0.125], [12.0, "<1%", None]):
        book.active.append(row)
    book.active["A4"].number_format, book.active["B4"].number_format = "000", "0%"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").fillna("").to_numpy().tolist() == [
        ["007", "7%", "0.125"],
        ["12", "<1%", ""],
    ]


def test_no_row_is_lost_without_a_header_or_with_r_row_names(write):
    table = read_table(write("a.tsv", "ACC\tTCGA-OR-A5J1-01A\t1\nACC\tTCGA-OR-A5J2-01A\t2\n"))
    assert table["column 3"].tolist() == ["1", "2"]
    assert read_table(write("b.tsv", "A\tB\np1\t1\t2\np2\t3\t4\n")).B.tolist() == ["2", "4"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", "a,b\nx,1\ny,2\nz,1,5\n", "line 4: 3 cells"),
        ("t.csv", "a,b,b\nx,1,2\n", "two different columns named 'b'"),
        ("t.csv", 'a,b\nx,"1\ny,2\n', "cannot be read"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:30], "cannot be read"),
        ("t.xlsx", "a,b\n", "cannot be read"),
        ("t.csv", "a,b\n" + "x,1\n" * 99 + "y\0,2\n", "not text"),
        ("t.xls", b"\xd0\xcf\x11\xe0" + bytes(500), "cannot be read"),
    ],
)
def test_a_bad_table_is_refused_with_its_name_and_cause(write, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_table(write(name, content))


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS", "MAX_LINE_LENGTH"])
def test_limits_hold_for_a_file_that_is_small_until_unpacked(write, monkeypatch, limit):
    path = write("t.csv.gz", gzip.compress(b"a,b\n" + b"x,1\n" * 2000 + b"x" * 2000))
    monkeypatch.setattr(tables, limit, 1000)
    with pytest.raises(InputError, match="Keep only the rows"):
        read_table(path)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1.234", "2.000,5"], [1234, 2000.5]),
        (["−1,5E-2", "1 234,5"], [-0.015, 1234.5]),
    ],
)
def test_numbers_follow_their_column(cells, numbers):
    assert parse_numbers(pd.Series(cells), FILE).tolist() == numbers


@pytest.mark.parametrize("cells", [["1,234", "7"], ["1,234", "0.5", "0,5"], ["1", "inf"], ["1e999"], ["<0.1"]])
def test_an_ambiguous_number_is_refused(cells):
    with pytest.raises(InputError, match=r"t\.csv, column 'x'"):
        parse_numbers(pd.Series(cells, name="x"), FILE)


def test_columns_are_found_whatever_their_case():
    assert find_column(pd.DataFrame(columns=["Patient ID"]), "case", "patient_id") == "Patient ID"
    with pytest.raises(InputError, match="could each be"):
        find_column(pd.DataFrame(columns=["Site", "SITE"]), "site")


def test_scores_are_ranges():
    ranges = parse_score_ranges(pd.Series(["<1%", "1–49 %", "50%", "≥ 50", "TPS 0,5", "TC 2%", "1-<50", None]), FILE)
    assert ranges.low[:7].tolist() == [0, 1, 50, 50, 0.5, 2, 1]
    assert ranges.high[:7].tolist() == [math.nextafter(1, 0), 49, 50, math.inf, 0.5, 2, math.nextafter(50, 0)]
    assert ranges.iloc[7].isna().all()
    with pytest.raises(InputError, match="'Jan-49' is not a score"):
        parse_score_ranges(pd.Series(["Jan-49"]), FILE)


@given(
    site=st.from_regex(r"[A-Z0-9]{2}", fullmatch=True),
    participant=st.from_regex(r"[A-Z0-9]{4}", fullmatch=True),
    sample=st.integers(1, 20),
    tail=st.sampled_from(["", "A", "A-11R", "B-11R-A29S-07", "Z-00-DX1", "A-01-TS2.0a-1b.svs", "A-02-BSA"]),
    separator=st.sampled_from("-."),
    case=st.sampled_from([str.upper, str.lower]),
)
def test_any_barcode_gives_its_patient_and_sample(site, participant, sample, tail, separator, case):
    patient = f"TCGA-{site}-{participant}"
    barcode = parse_barcode(case(f"{patient}-{sample:02d}{tail}".replace("-", separator)))
    assert barcode == (
        patient,
        site,
        sample,
        "ffpe" if "DX" in tail else "frozen" if "-0" in tail[:3] else "",
    )
    assert barcode.is_normal == (sample >= 10)
    assert parse_barcode(patient) == (patient, site, None, "")
    assert parse_barcode(patient + "9") is None


def test_grades_are_not_percentages():
    with pytest.raises(InputError, match=r"'2\+' is a grade"):
        parse_score_ranges(pd.Series(["5%", "2+"]), FILE)


@pytest.mark.parametrize("cell", ["≥50%", "≤1%", "µ", "東京"])
def test_valid_utf8_is_utf8(write, cell):
    content = "id,x\n" + "a,b\n" * 60_000 + f"c,{cell}\n"
    assert read_table(write("t.csv", content), CohortSource(encoding="cp1250")).x.iloc[-1] == cell


@pytest.mark.parametrize(
    ("encoding", "sites"),
    [
        ("shift_jis", ["名古屋", "札幌"]),
        ("gbk", ["天津", "武汉"]),
        ("cp1251", ["Самара", "Томск"]),
        ("cp1250", ["Białystok", "Łomża"]),
        ("mac_roman", ["Würzburg", "Genève"]),
    ],
)
def test_legacy_encoding_is_refused_until_it_is_named(write, encoding, sites):
    path = write("t.csv", f"id,site\na,{sites[0]}\nb,{sites[1]}\n".encode(encoding))
    with pytest.raises(InputError, match="Set `encoding`"):
        read_table(path)
    assert read_table(path, CohortSource(encoding=encoding)).site.tolist() == sites


@pytest.mark.parametrize("site", ["Logroño", "Liège", "négatif", "Tromsø", "St Mary’s", "1–49%"])
def test_windows_1252_needs_no_key(write, site):
    assert set(read_table(write("t.csv", ("id,site\n" + f"a,{site}\n" * 30).encode("cp1252"))).site) == {site}


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, text in sheets.items():
        sheet = book.create_sheet(title)
        for row in text.split():
            sheet.append(row.split(","))
    book.save(path)  # its default sheet stays empty
    return path


FIRST_SHEET = "slide,patient,tps s1,p1,5 s2,p2,0"


@pytest.mark.parametrize(
    "second", ["TPS,slide,patient,note 1,s1,p1,x", "slide,patient s3,p3", "image,case,score s3,p3,1", "s3,p3,1 s4,p4,2"]
)
def test_sheets_that_look_alike_are_refused(tmp_path, second):
    with pytest.raises(InputError, match=r"'old', 'new'.*`sheets`"):
        read_table(write_workbook(tmp_path / "t.xlsx", old=FIRST_SHEET, new=second))


@pytest.mark.parametrize("second", ["Notes see,above", "patient,age,sex p1,60,f", "slide,patient,qc s1,p1,ok"])
def test_other_sheets_are_ignored(tmp_path, second):
    assert read_table(
        write_workbook(tmp_path / "t.xlsx", cover="Export 2024", old=FIRST_SHEET, new=second)
    ).tps.tolist() == ["5", "0"]


def test_named_sheets_are_concatenated_by_column_name(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", old=FIRST_SHEET, new="TPS,slide,patient,note 70,s3,p3,x")
    assert read_table(path, CohortSource(sheets="New")).slide.tolist() == ["s3"]
    table = read_table(path, CohortSource(sheets=["old", "new"])).fillna("")
    assert table[["tps", "note"]].to_dict("list") == {"tps": ["5", "0", "70"], "note": ["", "", "x"]}
    with pytest.raises(InputError, match="Did you mean 'new'"):
        read_table(path, CohortSource(sheets=["old", "nwe"]))
