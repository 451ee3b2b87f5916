import zipfile

import openpyxl
import pytest

from fedlens import FedlensError
from fedlens.data.sources.sheets import cells
from tests.dicom_files import write_dicom
from tests.helpers import by_name, cohort_of, write_image, write_xls, write_xlsx

HEADER = ["File", "Diagnosis", "Patient ID", "Age"]
ROWS = [
    [f"{n:03d}.png", ("bénin", "malin")[n % 2], f"{n // 2:04d}x{n % 2}", 40 + n] for n in range(8)
]
EXPECTED = {name: label for name, label, *_ in ROWS}


@pytest.fixture
def flat(project):
    for number, (name, *_) in enumerate(ROWS):
        write_image(project / "scans" / name, number)
    return project / "scans"


def text(rows, separator=",", ending="\n"):
    return ending.join(separator.join(map(str, row)) for row in rows) + ending


def labelled(folder, content, overrides=None, **sheet):
    path = folder.parent / "labels.csv"
    if isinstance(content, list):
        content = text(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return cohort_of({"path": folder, "sheet": {"path": path, **sheet}}, overrides)


FORMS = {
    "plain": text([HEADER, *ROWS]),
    "semicolons in Windows-1252": text([HEADER, *ROWS], ";", "\r\n").encode("cp1252"),
    "tabs in UTF-16": text([HEADER, *ROWS], "\t", "\r\n").encode("utf-16"),
    "a byte-order mark and old Mac lines": text([HEADER, *ROWS], ",", "\r").encode("utf-8-sig"),
    "a separator line": "sep=|\n" + text([HEADER, *ROWS], "|"),
    "titles, gaps and totals": text(
        [
            ["Breast study, 2024"],
            [],
            HEADER,
            *ROWS[:3],
            [""] * 4,
            HEADER,
            *ROWS[3:],
            ["Total", 8],
            ["Exported by the PACS"],
        ]
    ),
    "case and spaces": text(
        [
            [f" {name.upper()} " for name in HEADER],
            [" 000.PNG", "Bénin\u00a0", *ROWS[0][2:]],
            *ROWS[1:],
        ]
    ),
    "Windows paths": text([HEADER, *([rf"C:\Study\scans\{r[0]}", *r[1:]] for r in ROWS)]),
    "numbers without zeros or extension": text(
        [HEADER, *([n, *r[1:]] for n, r in enumerate(ROWS))]
    ),
    "decimal commas": text([HEADER, *([*row[:3], f"{row[3]},0"] for row in ROWS)], ";"),
    "a full stop": text([HEADER, [ROWS[0][0], "bénin.", *ROWS[0][2:]], *ROWS[1:]]),
    "a repeated row": text([HEADER, *ROWS, ROWS[0]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_sheets_as_people_save_them(flat, form):
    cohort = labelled(flat, FORMS[form])
    assert by_name(cohort, "label") == EXPECTED
    assert by_name(cohort, "patient")["002.png"] == "0001x0"
    assert cohort.manifest["age"].tolist() == list(range(40, 48))


@pytest.mark.parametrize("write", [write_xlsx, write_xls])
def test_workbooks_whatever_their_name(flat, write, capsys):
    rows = [["A title"], [], HEADER, *([n, *row[1:]] for n, row in enumerate(ROWS))]
    cohort = cohort_of({"path": flat, "sheet": write(flat.parent / "labels.csv", rows)})
    assert by_name(cohort, "label") == EXPECTED
    assert "'File' joins on the file name; 'Diagnosis' is the label" in capsys.readouterr().out


def test_zeros_that_a_cell_format_shows_are_kept_and_tabs_can_be_named(flat):
    path = write_xlsx(flat.parent / "x.xlsx", [HEADER, *([*r[:2], n] for n, r in enumerate(ROWS))])
    book = openpyxl.load_workbook(path)
    for cell in book.active["C"]:
        cell.number_format = "0000"
    book.copy_worksheet(book.active)
    book.save(path)
    with pytest.raises(FedlensError, match=r"several worksheets.*sheet\.tab"):
        cohort_of({"path": flat, "sheet": path})
    cohort = cohort_of({"path": flat, "sheet": {"path": path, "tab": "Sheet"}})
    assert by_name(cohort, "patient")["007.png"] == "0007"


def test_a_site_column_makes_clients_with_their_own_patient_ids(flat):
    rows = [["Hospital", "image", "class", "patient"]]
    rows += [[("North", "South")[n // 4], *row[:2], n % 4] for n, row in enumerate(ROWS)]
    cohort = labelled(flat, rows)
    assert (cohort.clients, cohort.classes) == (("North", "South"), ("bénin", "malin"))
    assert cohort.manifest["group"].nunique() == 8


def test_unknown_columns_are_found_by_their_values_and_doubtful_ones_must_be_named(flat):
    odd = [["Bild", "Befund"], *(row[:2] for row in ROWS)]
    assert by_name(labelled(flat, odd), "label") == EXPECTED
    with pytest.raises(FedlensError, match=r"Bild, Befund.*sheet\.join"):
        labelled(flat, [odd[0], ["elsewhere.png", "malin"]])
    assert by_name(labelled(flat, odd, join="bild", label="Befund"), "label") == EXPECTED
    two = [["file", "label", "pathology"], *([*row[:2], "x"] for row in ROWS)]
    with pytest.raises(FedlensError, match="each of label, pathology could be the label"):
        labelled(flat, two)
    assert by_name(labelled(flat, two, label="label"), "label") == EXPECTED


def test_every_fault_is_in_one_error_and_skipped_only_on_request(flat):
    (flat / "000.png").write_text("broken")
    write_image(flat / "unlisted.png", 99)
    rows = [
        HEADER,
        ROWS[0],
        [ROWS[1][0], "n/a"],
        *ROWS[2:],
        ["gone.png", "malin"],
        [ROWS[2][0], "malin"],
    ]
    before = {path: path.read_bytes() for path in flat.iterdir()}
    with pytest.raises(FedlensError) as caught:
        labelled(flat, rows)
    for part in (
        "000.png: it is not an image",
        "001.png: its row has no label",
        "002.png: its rows disagree on the label",
        "row 10: no image matches 'gone.png'",
        "unlisted.png: no row matches",
        "data.skip=[unreadable,unmatched]",
    ):
        assert part in str(caught.value)
    with pytest.raises(FedlensError, match="cannot be read"):
        labelled(flat, rows, {"data.skip": ["unmatched"]})
    cohort = labelled(flat, rows, {"data.skip": ["unmatched", "unreadable"]})
    assert (len(cohort.manifest), len(cohort.audit.skipped)) == (5, 5)
    assert {path: path.read_bytes() for path in flat.iterdir()} == before


def test_a_row_never_labels_a_namesake_in_another_folder(project):
    for seed, name in enumerate(("a/1.png", "b/1.png", "b/2.png")):
        write_image(project / "scans" / name, seed)
    rows = [["path", "label"], ["a\\1.png", "x"], ["b/1.png", "y"], ["2.png", "x"]]
    assert labelled(project / "scans", rows).manifest["label"].tolist() == ["x", "y", "x"]
    with pytest.raises(FedlensError, match=r"no image matches 'a/2\.png'"):
        labelled(project / "scans", [*rows[:3], ["a/2.png", "x"]])
    with pytest.raises(FedlensError, match=r"'1\.png' fits 2 files"):
        labelled(project / "scans", [rows[0], ["1.png", "x"], rows[3]])


@pytest.fixture
def archive(project):
    for patient in range(4):
        for side in "LR":
            write_dicom(
                project / "pacs" / f"exam{patient}" / f"IM{ord(side)}",
                (patient, ord(side)),
                PatientID=f"00{patient + 1}",
                AccessionNumber=f"A{patient}",
                StudyInstanceUID=f"1.2.3.{patient}",
                ImageLaterality=side,
            )
    return project / "pacs"


@pytest.mark.parametrize(
    ("column", "key"),
    [
        ("PatientID", "00{1}"),
        ("MRN", "{1}"),
        ("Accession No.", "a{0}"),
        ("Study UID", "1.2.3.{0}"),
        ("ID", "A{0}"),
    ],
)
def test_rows_join_on_dicom_headers(archive, column, key):
    rows = [[column, "Diagnosis"], *([key.format(n, n + 1), "xy"[n % 2]] for n in range(4))]
    manifest = labelled(archive, rows).manifest
    assert manifest["label"].tolist() == list("xxyyxxyy")
    assert manifest["patient"].tolist() == ["001", "001", "002", "002", "003", "003", "004", "004"]
    assert manifest["group"].nunique() == 4


def test_laterality_labels_each_breast(archive):
    rows = [["PatientID", "Side", "Pathology"]]
    rows += [[n + 1, side, "xy"[side == "Right"]] for n in range(4) for side in ("Right", "left")]
    assert labelled(archive, rows).manifest["label"].tolist() == list("xy" * 4)
    with pytest.raises(FedlensError, match="no row matches it"):
        labelled(archive, rows[:-1])


def test_ids_that_differ_only_in_zeros_are_not_confused(project):
    for seed, patient in enumerate(("07", "007", "8")):
        write_dicom(project / "pacs" / f"{seed}.dcm", seed, PatientID=patient)
    rows = [["patient", "label"], ["07", "x"], ["007", "x"], ["8", "y"]]
    assert labelled(project / "pacs", rows).manifest["patient"].tolist() == ["07", "007", "8"]
    with pytest.raises(FedlensError, match="no image matches '7'"):
        labelled(project / "pacs", [rows[0], ["7", "x"], rows[3]])


def test_a_stray_separator_is_an_error(flat):
    with pytest.raises(FedlensError, match=r"more cells than its header in row\(s\) 3"):
        labelled(flat, [HEADER, ROWS[0], [ROWS[1][0], "malin, grade 2", *ROWS[1][2:]], *ROWS[2:]])


def test_an_unclosed_quote_is_an_error(flat):
    with pytest.raises(FedlensError, match="row 2 opens a quote"):
        labelled(flat, [HEADER, [*ROWS[0][:3], '"4'], *ROWS[1:]])


def test_oversized_sheets_are_refused_unread(flat, monkeypatch):
    with (flat.parent / "big.csv").open("wb") as file:
        file.truncate(cells.MAX_BYTES + 1)
    monkeypatch.setattr(cells, "MAX_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile(flat.parent / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(2 * 10**6))
    for name in ("big.csv", "bomb.xlsx"):
        with pytest.raises(FedlensError, match="too large for a label sheet"):
            cohort_of({"path": flat, "sheet": name})


@pytest.mark.parametrize(
    "top",
    [[], [["Aufnahme", "Befund"]], [["Studie", "2024"], [], ["Aufnahme", "Befund"]]],
    ids=["no header", "a header", "a title"],
)
def test_the_header_is_found_above_rows_that_name_no_image(flat, top):
    rows = [*top, ["999.png", "malin"], *(row[:2] for row in ROWS)]
    cohort = labelled(flat, rows, {"data.skip": ["unmatched"]})
    assert by_name(cohort, "label") == EXPECTED
    assert ["'999.png'" in line for line in cohort.audit.skipped] == [True]


def test_a_sheet_from_before_the_images_were_converted(flat):
    rows = [HEADER, *([row[0].replace("png", "dcm"), *row[1:]] for row in ROWS)]
    assert by_name(labelled(flat, rows), "label") == EXPECTED


def test_two_columns_of_numbers_that_both_match_must_be_told_apart(flat):
    rows = [["Zeile", "Nummer", "label"], *([7 - n, n, row[1]] for n, row in enumerate(ROWS))]
    with pytest.raises(FedlensError, match=r"each of Zeile, Nummer match.*sheet\.join"):
        labelled(flat, rows)


def with_column(name, values):
    return [["file", "label", name], *([*row[:2], v] for row, v in zip(ROWS, values, strict=True))]


@pytest.mark.parametrize("name", ["lesion_id", "Study", "Exam No.", "slide", "SeriesInstanceUID"])
def test_a_column_of_ids_keeps_images_together(flat, name):
    rows = with_column(name, [f"X{n % 4}" for n in range(8)])
    groups = labelled(flat, rows).manifest["group"]
    assert (groups.nunique(), groups[:4].tolist()) == (4, groups[4:].tolist())
    assert labelled(flat, rows, group=[]).manifest["group"].nunique() == 8


def test_lesions_that_are_numbered_within_a_patient_join_no_patients(flat):
    rows = [[*HEADER, "lesion"], *([*row, n % 4] for n, row in enumerate(ROWS))]
    assert labelled(flat, rows).manifest["group"].nunique() == 8


@pytest.mark.parametrize(
    ("name", "values"),
    [("fold", ("Training", "test")), ("Usage", ("train", "holdout")), ("is_test", ("0", "1"))],
)
def test_a_split_is_known_by_its_values(flat, name, values):
    manifest = labelled(flat, with_column(name, [values[n >= 6] for n in range(8)])).manifest
    assert (manifest["split"] == "test").tolist() == [False] * 6 + [True] * 2


def test_numbered_folds_and_the_site_of_a_lesion_are_not_taken_for_more(flat):
    cohort = labelled(flat, with_column("fold", [n % 3 for n in range(8)]))
    assert "'fold' is not used" in " ".join(cohort.audit.findings)
    cohort = labelled(flat, with_column("site", ["face", "upper extremity"] * 4))
    assert set(cohort.manifest["site"]) == {"a"}


def test_columns_that_differ_in_case_are_both_kept(flat):
    rows = [["file", "label", "Grade", "grade"], *([*row[:2], 1, 2] for row in ROWS)]
    cohort = labelled(flat, rows)
    cohort.export("again.csv")
    for manifest in (cohort.manifest, cohort_of("again.csv").manifest):
        assert manifest[["grade_2", "grade"]].drop_duplicates().to_numpy().tolist() == [[1, 2]]


def test_a_class_called_na(flat):
    rows = [["file", "label"], *([row[0], ("NA", "AD")[n % 2]] for n, row in enumerate(ROWS))]
    with pytest.raises(FedlensError, match=r"'NA' counts as missing.*not_missing=\[NA\]"):
        labelled(flat, rows)
    assert labelled(flat, rows, {"data.positive": "NA"}).classes == ("AD", "NA")
    labelled(flat, rows, not_missing=["NA"]).export("again.csv")
    assert cohort_of("again.csv").classes == ("AD", "NA")


def test_an_encoding_that_is_a_guess_is_said_to_be_one(flat):
    rows = [
        ["file", "label"],
        *([row[0], ("łagodny", "złośliwy")[n % 2]] for n, row in enumerate(ROWS)),
    ]
    content = text(rows).encode("cp1250")
    assert "sheet.encoding=cp1250" in " ".join(labelled(flat, content).audit.findings)
    cohort = labelled(flat, content, encoding="cp1250")
    assert set(cohort.classes) == {"łagodny", "złośliwy"}
    assert "encoding" not in " ".join(cohort.audit.findings)


def test_each_side_may_have_a_label_column(archive):
    rows = [["PatientID", "Diagnosis L", "Diagnosis R"], *([n + 1, "x", "y"] for n in range(4))]
    assert labelled(archive, rows).manifest["label"].tolist() == list("xy" * 4)


def test_too_many_cells_are_refused_before_any_is_read(flat, monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELLS", 20)
    monkeypatch.setattr(cells, "_text", None)
    for content in ([HEADER, *ROWS], write_xlsx(flat.parent / "x", [HEADER, *ROWS]).read_bytes()):
        with pytest.raises(FedlensError, match="too large for a label sheet"):
            labelled(flat, content)


def test_a_missing_label_column_is_not_made_up_for(flat):
    rows = [["file", "Follow-up #", "age"], *([row[0], n % 2, 40] for n, row in enumerate(ROWS))]
    with pytest.raises(FedlensError, match="Follow-up # could be the label"):
        labelled(flat, rows)
    eyes = [
        ["left", "right", "Right-Grade"],
        *([ROWS[n][0], ROWS[n + 4][0], n % 2] for n in range(4)),
    ]
    with pytest.raises(FedlensError, match=r"000\.png: its row has no label"):
        labelled(flat, eyes)


def test_a_folder_of_augmented_copies_confuses_no_row_and_no_split(project):
    for number, (name, *_) in enumerate(ROWS):
        write_image(project / "scans" / ("train", "test")[number > 5] / name, number)
        write_image(project / "scans" / "augmented" / name, 50 + number)
    (project / "scans" / "gone.txt").symlink_to("nowhere")
    assert by_name(labelled(project / "scans", [HEADER, *ROWS]), "label") == EXPECTED


def test_numbers_mean_the_same_in_scientific_notation_and_full_width_digits(flat):
    grades = ["0", "1.0E+00", "0E+00", "1", "0E-01", "1", "0.00e+00", "1"]
    patients = ["12", "\uff11\uff12", "1.2E+01", "P3", "p\uff13", "120", "1200000000", "4"]
    rows = zip(EXPECTED, grades, patients, strict=True)
    cohort = labelled(flat, [HEADER[:3], *rows])
    assert list(by_name(cohort, "label").values()) == ["0", "1"] * 4
    assert cohort.manifest["group"].factorize()[0].tolist() == [0, 0, 0, 1, 1, 2, 3, 4]


@pytest.mark.parametrize("counter", ["ID", "Image No", "name"])
def test_a_row_counter_is_not_taken_for_the_key(flat, counter):
    rows = [[counter, "Case", "label"], *([n, 7 - n, ROWS[7 - n][1]] for n in range(8))]
    with pytest.raises(FedlensError, match=rf"each of {counter}, Case match.*sheet\.join"):
        labelled(flat, rows)
    assert by_name(labelled(flat, rows, join="Case"), "label") == EXPECTED


def test_a_row_counter_beside_the_key_is_no_rival(flat):
    rows = [["Nr", "ID", "label"], *([n, 7 - n, ROWS[7 - n][1]] for n in range(8))]
    assert by_name(labelled(flat, rows), "label") == EXPECTED


@pytest.mark.parametrize(
    "key",
    [
        "/data/upload/12/0badf00d-left_foot_{}.png",
        "/data/local-files/?d=scans/week%201/left%20foot%20({}).png",
        "https://files.example/week%201/left%20foot%20%28{}%29.png?expires=9&sign=a/b",
    ],
)
def test_keys_as_labelling_tools_write_them(project, key):
    for n in range(8):
        write_image(project / "scans" / "week 1" / f"left foot ({n}).png", n)
    rows = [["id", "image", "label"], *([90 + n, key.format(n), "xy"[n // 4]] for n in range(8))]
    assert labelled(project / "scans", rows).manifest["label"].tolist() == list("xxxxyyyy")


@pytest.mark.parametrize(
    ("column", "key"), [("Study", "1.2.{}"), ("path", "D:\\pacs\\ward\\1.2.{}\\"), ("ID", "1.2.{}")]
)
def test_a_row_may_name_a_folder(project, column, key):
    for n in range(8):
        write_image(project / "scans" / "ward" / f"1.2.{n // 2}" / f"view{n % 2}" / "a.png", n)
    rows = [[column, "label"], *([key.format(n), "xy"[n % 2]] for n in range(4))]
    manifest = labelled(project / "scans", rows).manifest
    assert manifest["label"].tolist() == list("xxyyxxyy")
    assert manifest["group"].factorize()[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    with pytest.raises(FedlensError, match="'view0' fits 4 folders"):
        labelled(project / "scans", [*rows, ["view0", "x"]])


def test_a_given_split_without_a_training_part_points_to_redraw(flat):
    rows = with_column("split", ["val"] * 4 + ["test"] * 4)
    with pytest.raises(FedlensError, match=r"data\.sites\.a\.splits=redraw"):
        labelled(flat, rows)
    assert "train" in set(labelled(flat, rows, {"data.sites.a.splits": "redraw"}).manifest["split"])


def test_boxes_need_a_row_that_is_about_one_image(archive):
    header = ["PatientID", "Side", "label", "x", "y", "width", "height"]
    rows = [[n + 1, side, "xy"[n % 2], 2, 2, 5, 5] for n in range(4) for side in "LR"]
    assert labelled(archive, [header, *rows]).manifest["masks"].notna().all()
    both = [header, *([row[0], "both", *row[2:]] for row in rows[::2])]
    with pytest.raises(FedlensError, match=r"about several images.*masks=none"):
        labelled(archive, both)


def test_boxes_that_were_drawn_on_larger_images_need_their_size(flat):
    rows = [["file", "label", "x1", "y1", "x2", "y2"]]
    rows += [[*row[:2], 8 * n, 8 * n, 8 * n + 16, 8 * n + 16] for n, row in enumerate(ROWS)]
    cohort = labelled(flat, rows)
    assert cohort.manifest["masks"].isna().all()
    assert "image_width and image_height" in " ".join(cohort.audit.findings)
    sized = [[*rows[0], "image_width", "image_height"], *([*row, 80, 80] for row in rows[1:])]
    assert labelled(flat, sized).manifest["masks"].notna().all()


def test_a_column_of_sources_is_offered_as_the_site_and_checked_as_a_shortcut(project):
    rows = [["file", "label", "Source"]]
    for n in range(40):
        write_image(project / "scans" / f"{n}.png", n, size=(8, 8))
        rows.append([f"{n}.png", "xy"[n % 2], ("Graz", "Perth")[n % 2]])
    findings = " ".join(labelled(project / "scans", rows).audit.findings)
    assert "sheet.site=Source" in findings
    assert "source alone predicts 'y' with AUC 1.00" in findings
