import pandas as pd
import pytest

from pdl1lib.run.params_files import load_params
from pdl1lib.run.privacy import Pseudonymizer, select_public_params

INPUTS = ["/home/Ada Okafor/PD L1/Ibsen H.svs", "/home/Ada Okafor/PD L1/H.svs", "/home/Ada Okafor/tiles/Ibsen 2"]


def test_parameters_show_the_method_and_no_path_id_host_or_password():
    cohort = {"slide_folder": "/home/okafor", "expression": "okafor.csv", "where": {"patient_id": ["okafor"]}}
    values = cohort | {"scheduler": "tls://okafor:1", "fetch.api": "https://me:okafor@example.invalid", "seed": 3}
    values |= {"external": cohort | {"name": "Centre B"}, "compare": ["okafor"], "tps.classes": {"okafor": "TP"}}
    public = select_public_params(load_params(None, values | {"threshold": "median"}).model_dump(mode="json"))
    assert "okafor" not in str(public)
    expected = {"seed": "3", "threshold": "median", "external.1.name": "Centre B", "external.1.where": "(set)"}
    expected |= {"mil.encoder": "timm/resnet34.tv_in1k", "milts.augmentation.crop": "0.8", "expression": "(set)"}
    assert expected.items() <= public.items()


@pytest.mark.parametrize(
    "private",
    [
        INPUTS[0],
        "Ibsen H.svs",
        "/home/Ada Okafor/PD L1/other/Ibsen.xml",
        "/home/Ada Okafor/tiles/Ibsen 2/Ibsen_0_0.png",
        "Ibsen_0_0.PNG",
        "/mnt/ibsen/data",
    ],
)
def test_messages_lose_paths_and_file_names(private):
    message = "{} is damaged at 0.5 µm/px. Give a .h5 file; see slides.csv."
    assert Pseudonymizer("secret", False, INPUTS).redact_text(message.format(private)) == message.format("[file]")


def test_a_rows_id_is_removed_from_its_message():
    table = pd.DataFrame({"slide_id": ["Ibsen", "o"], "status": ["No file matches Ibsen.", "ok"]})
    assert Pseudonymizer("secret", False, []).pseudonymize_table(table)["status"].tolist() == [
        "No file matches [id].",
        "ok",
    ]
