"""Stand-ins for public label sheets: their columns, with made-up rows."""

import csv
from collections.abc import Callable
from typing import NamedTuple

from tests.dicom_files import write_dicom
from tests.helpers import write_image

COUNT = 24


class StandIn(NamedTuple):
    header: str
    rows: Callable[[int], list]
    """For a number, its rows."""
    images: Callable[[int], dict]
    """For a number, the right class of each of its files."""
    line: str = ""
    """The setting that fedlens must offer, where the sheet leaves a choice."""
    groups: int = COUNT


def pick(options, n):
    options = options.split("/")
    return options[n % len(options)]


def marks(count, at, yes="1.0", no="0.0"):
    return [yes if column == at else no for column in range(count)]


NIH = "No Finding/Effusion/Nodule|Effusion/Mass|Nodule"
EYE = "normal fundus/cataract/drusen\uff0ccataract"

SHEETS = {
    "HAM10000": StandIn(
        "lesion_id,image_id,dx,dx_type,age,sex,localization,dataset",
        lambda n: [
            [
                f"HAM_{n // 2}",
                f"ISIC_00{n + 243}",
                pick("nv/mel/bkl", n // 2),
                pick("histo/consensus", n),
                40.0,
                "male",
                "back",
                pick("vidir_modern/rosendahl", n // 2),
            ]
        ],
        lambda n: {f"ISIC_00{n + 243}.jpg": pick("nv/mel/bkl", n // 2)},
        groups=12,
    ),
    "ISIC 2017": StandIn(
        "image_id,melanoma,seborrheic_keratosis",
        lambda n: [[f"ISIC_{n:07d}", *marks(2, n % 3)]],
        lambda n: {f"ISIC_{n:07d}.jpg": pick("melanoma/not melanoma/not melanoma", n)},
        "finding=melanoma",
    ),
    "ISIC 2019": StandIn(
        "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK",
        lambda n: [[f"ISIC_{n:07d}", *marks(9, n % 8)]],
        lambda n: {f"ISIC_{n:07d}.jpg": pick("MEL/NV/BCC/AK/BKL/DF/VASC/SCC", n)},
    ),
    "ISIC 2020": StandIn(
        "image_name,patient_id,sex,age_approx,anatom_site_general_challenge,diagnosis,benign_malignant,target",
        lambda n: [
            [
                f"ISIC_{n + 263}",
                f"IP_{n // 3}",
                "male",
                45.0,
                "torso",
                pick("nevus/melanoma/unknown/melanoma", n),
                pick("benign/malignant", n),
                n % 2,
            ]
        ],
        lambda n: {f"ISIC_{n + 263}.jpg": pick("benign/malignant", n)},
        "label=benign_malignant",
        8,
    ),
    "APTOS": StandIn(
        "id_code,diagnosis",
        lambda n: [[f"{n * 7919:05x}c1434d8", n % 5]],
        lambda n: {f"{n * 7919:05x}c1434d8.png": str(n % 5)},
    ),
    "EyePACS": StandIn(
        "image,level",
        lambda n: [[f"{10 + n // 2}_{pick('left/right', n)}", n % 3]],
        lambda n: {f"{10 + n // 2}_{pick('left/right', n)}.jpeg": str(n % 3)},
        groups=12,
    ),
    "Messidor-2": StandIn(
        "image_id,adjudicated_dr_grade,adjudicated_dme,adjudicated_gradable",
        lambda n: [[f"20051020_{43808 + n}_0100_PP.png", n % 4, n % 2, 1]],
        lambda n: {f"20051020_{43808 + n}_0100_PP.png": str(n % 4)},
        "label=adjudicated_dr_grade",
    ),
    "ODIR-5K": StandIn(
        "ID,Patient Age,Patient Sex,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,N,D,G,C,A,H,M,O",
        lambda n: [
            [
                n,
                50 + n,
                "Female",
                f"{n}_left.jpg",
                f"{n}_right.jpg",
                pick(EYE, n),
                pick(EYE, n // 2),
                *marks(8, n % 8, 1, 0),
            ]
        ],
        lambda n: {
            f"{n}_{side}.jpg": pick("not cataract/cataract/cataract", at)
            for side, at in (("left", n), ("right", n // 2))
        },
        "finding=cataract",
    ),
    "RFMiD": StandIn(
        "ID,Disease_Risk,DR,ARMD,MH,DN,MYA",
        lambda n: [[n + 1, int(n % 7 < 5), *marks(5, n % 7, 1, 0)]],
        lambda n: {f"{n + 1}.png": "Disease_Risk" if n % 7 < 5 else "not Disease_Risk"},
        "finding=Disease_Risk",
    ),
    "IDRiD": StandIn(
        "Image name,Retinopathy grade,Risk of macular edema ,,,",
        lambda n: [[f"IDRiD_{n + 1:03d}", n % 5, n % 3, "", "", ""]],
        lambda n: {f"IDRiD_{n + 1:03d}.jpg": str(n % 5)},
        "label=Retinopathy_grade",
    ),
    "NIH": StandIn(
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y]",
        lambda n: [
            [
                f"{n // 2:08d}_{n % 2:03d}.png",
                pick(NIH, n),
                n % 2,
                n // 2,
                58,
                "M",
                "PA",
                2682,
                2749,
                0.143,
                0.143,
            ]
        ],
        lambda n: {
            f"{n // 2:08d}_{n % 2:03d}.png": pick("not Effusion/Effusion/Effusion/not Effusion", n)
        },
        "finding=Effusion",
        12,
    ),
    "CheXpert": StandIn(
        "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Cardiomegaly,Edema,Pleural Effusion,Support Devices",
        lambda n: [
            [
                f"CheXpert-v1.0-small/train/patient{n // 2:05d}/study{n % 2 + 1}/view1_frontal.jpg",
                "Male",
                60,
                "Frontal",
                pick("AP/PA", n),
                pick("1.0//", n),
                pick("/0.0/1.0", n),
                pick("/-1.0/", n),
                pick("1.0//0.0/-1.0", n),
                pick("/1.0", n),
            ]
        ],
        lambda n: {
            f"train/patient{n // 2:05d}/study{n % 2 + 1}/view1_frontal.jpg": pick(
                "Pleural Effusion/not Pleural Effusion/not Pleural Effusion/uncertain", n
            )
        },
        "finding=Pleural_Effusion",
        12,
    ),
    "RSNA pneumonia": StandIn(
        "patientId,x,y,width,height,Target",
        lambda n: [
            [f"0004cfab-{n:04x}", *box, n % 2]
            for box in ([[2, 3, 9, 9], [15, 3, 9, 9]] if n % 2 else [[""] * 4])
        ],
        lambda n: {f"0004cfab-{n:04x}.dcm": str(n % 2)},
    ),
    "RSNA mammography": StandIn(
        "site_id,patient_id,image_id,laterality,view,age,cancer,biopsy,invasive,BIRADS,implant,density,machine_id,difficult_negative_case",
        lambda n: [
            [
                1 + n // 12,
                100 + n // 2,
                462822612 + n,
                pick("L/R", n),
                "CC",
                61,
                n % 2,
                int(n % 4 > 0),
                int(n % 4 == 1),
                n % 3,
                0,
                pick("B/C", n),
                29 + n % 2,
                False,
            ]
        ],
        lambda n: {f"{100 + n // 2}/{462822612 + n}.dcm": pick("not cancer/cancer", n)},
        "finding=cancer",
        12,
    ),
    "VinDr-CXR": StandIn(
        "image_id,class_name,class_id,rad_id,x_min,y_min,x_max,y_max",
        lambda n: [
            [f"50a418{n:02x}", name, 3, f"R{at}", *([2, 2, 9, 9] if n % 2 else [""] * 4)]
            for at, name in enumerate(
                ["Cardiomegaly", "Nodule/Mass"] if n % 2 else ["No finding"] * 2
            )
        ],
        lambda n: {f"50a418{n:02x}.dicom": pick("not Cardiomegaly/Cardiomegaly", n)},
        "finding=Cardiomegaly",
    ),
    "VinDr-Mammo": StandIn(
        "study_id,series_id,image_id,laterality,view_position,height,width,breast_birads,breast_density,split",
        lambda n: [
            [
                f"b8d27{n // 2}",
                f"b3651{n // 2}",
                f"d8125{n}",
                pick("L/R", n),
                "CC",
                3518,
                2800,
                f"BI-RADS {1 + n % 3}",
                pick("DENSITY C/DENSITY B", n),
                "test" if n > 19 else "training",
            ]
        ],
        lambda n: {f"b8d27{n // 2}/d8125{n}.dicom": f"BI-RADS {1 + n % 3}"},
        "label=breast_birads",
        12,
    ),
    "PAD-UFES-20": StandIn(
        "patient_id,lesion_id,smoke,drink,age,gender,fitspatrick,region,diagnostic,itch,grew,img_id,biopsed",
        lambda n: [
            [
                f"PAT_{n // 2}",
                n % 5,
                n % 2 == 0,
                n % 2 == 1,
                55,
                "MALE",
                3.0,
                "NECK",
                pick("NEV/BCC/ACK", n),
                True,
                "UNK",
                f"PAT_{n // 2}_{n}_530.png",
                n % 3 == 1,
            ]
        ],
        lambda n: {f"PAT_{n // 2}_{n}_530.png": pick("NEV/BCC/ACK", n)},
        groups=12,
    ),
    "BUS-BRA": StandIn(
        "ID,Case,Histology,Pathology,BIRADS,Device,Width,Height,Side,BBOX",
        lambda n: [
            [
                f"bus_{n // 2:04d}-{pick('l/r', n)}",
                n // 2,
                pick("cyst/carcinoma", n // 2),
                pick("benign/malignant", n // 2),
                2 + n % 4,
                "GE",
                274,
                353,
                pick("left/right", n),
                "[91,24,103,79]",
            ]
        ],
        lambda n: {f"bus_{n // 2:04d}-{pick('l/r', n)}.png": pick("benign/malignant", n // 2)},
        groups=12,
    ),
}


def write(stand_in, root):
    """It returns the source, and the right class of each file."""
    labels = {name: label for n in range(COUNT) for name, label in stand_in.images(n).items()}
    for seed, name in enumerate(labels):
        writer = write_dicom if name.endswith((".dcm", ".dicom")) else write_image
        writer(root / "images" / name, seed)
    with (root / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        rows = (row for n in range(COUNT) for row in stand_in.rows(n))
        csv.writer(file).writerows([stand_in.header.split(","), *rows])
    source = {"path": root / "images", "sheet": root / "labels.csv"}
    return source, {str(root / "images" / name): label for name, label in labels.items()}
