import pytest

from pdl1lib.cohort import label_patients, read_slides
from pdl1lib.params.cohort import CohortParams


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def label(write):
    """Label a cohort from the text of its tables."""

    def label_tables(slides, expression=None, saved_labelling=None, **settings):
        tables = {
            "slides": write("slides.csv", slides),
            "expression": expression and write("x.txt", expression),
        }
        params = CohortParams(**tables, **settings)
        return label_patients(params, read_slides(params), saved_labelling)

    return label_tables
