import struct
import zlib

import cv2
import gdcm
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from fedlens import FedlensError, load_image
from fedlens.data.images import formats
from fedlens.data.images.decode import fit_square, read_header, upright
from fedlens.data.images.formats import is_image
from fedlens.params.data import Image as ImageSettings
from tests.dicom_files import dicom, save, write_dicom
from tests.helpers import cohort_of

RAMP = np.tile(np.arange(256, dtype=np.uint8), (32, 1))
COLOUR = np.dstack([RAMP, RAMP[:, ::-1], np.broadcast_to(2 * RAMP[0, :32, None], RAMP.shape)])


def assert_shows(path, expected, within=0, **options):
    pixels = load_image(path, **options)
    assert (pixels.dtype, pixels.shape) == (np.uint8, (*expected.shape[:2], 3))
    assert np.abs(pixels - np.atleast_3d(expected).astype(int)).max() <= within


@pytest.mark.parametrize("name", ["PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "AVIF", "HEIF"])
def test_formats_are_told_by_content(project, name):
    lossy = {"quality": 98} if name in ("JPEG", "WEBP", "AVIF", "HEIF") else {}
    image, path = Image.fromarray(COLOUR), project / "1.2.840.17"
    # Not as a plugin of Pillow's, which would then also read it.
    (pillow_heif.from_pillow(image) if name == "HEIF" else image).save(path, format=name, **lossy)
    assert is_image(path)
    assert_shows(path, COLOUR, within=8 if lossy else 0)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_deep_ramp_stays_a_ramp(project, suffix, bits):
    deep = (RAMP / 255 * (2**bits - 1)).round().astype(np.uint16)
    Image.fromarray(deep).save(path := project / f"x.{suffix}")
    assert_shows(path, RAMP)


def test_a_16_bit_twin_keeps_its_brightness(project):
    Image.fromarray((50 + RAMP // 2).astype(np.uint16) * 257).save(path := project / "x.png")
    assert_shows(path, 50 + RAMP // 2)


@pytest.mark.parametrize(
    ("mode", "name"), [("P", "x.png"), ("CMYK", "x.tif"), ("CMYK", "x.jpg"), ("RGBA", "x.png")]
)
def test_colour_modes(project, mode, name):
    Image.fromarray(COLOUR[:1]).convert(mode, palette=Image.Palette.ADAPTIVE).save(project / name)
    assert_shows(project / name, COLOUR[:1], within=4)


def test_transparent_pixels_are_black(project):
    Image.fromarray(np.dstack([np.full_like(RAMP, 255), RAMP])).save(project / "x.png")
    assert_shows(project / "x.png", RAMP)


STORED_FOR_ORIENTATION = {
    1: COLOUR,
    2: COLOUR[:, ::-1],
    3: COLOUR[::-1, ::-1],
    4: COLOUR[::-1],
    5: COLOUR.swapaxes(0, 1),
    6: np.rot90(COLOUR),
    7: COLOUR[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOUR, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", STORED_FOR_ORIENTATION)
def test_all_eight_orientations_agree(project, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED_FOR_ORIENTATION[orientation]).save(project / f"x.{suffix}", exif=exif)
    assert_shows(project / f"x.{suffix}", COLOUR, within=8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", STORED_FOR_ORIENTATION)
def test_the_header_tells_how_to_turn_the_stored_pixels(project, orientation, suffix):
    stored, exif = STORED_FOR_ORIENTATION[orientation], Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(project / f"x.{suffix}", exif=exif)
    header = read_header(project / f"x.{suffix}", None)
    assert header.stored_size == (256, 32)
    np.testing.assert_array_equal(upright(stored, header.orientation), COLOUR)


def test_monochrome_twins_load_alike(project):
    deep = RAMP.astype(np.uint16) * 16
    assert_shows(save(dicom(deep, bits=12), project / "two"), RAMP)
    assert_shows(save(dicom(4095 - deep, "MONOCHROME1", 12), project / "one"), RAMP)


@pytest.mark.parametrize(
    ("function", "expected"),
    [("LINEAR", [0, 0, 128, 192, 255]), ("SIGMOID", [0, 30, 128, 186, 255])],
)
def test_rescale_then_the_first_window(project, function, expected):
    hounsfield = np.array([[-1000, -160, 40, 140, 2000]])
    header = {"RescaleSlope": 2, "RescaleIntercept": -1024, "VOILUTFunction": function}
    window = {"WindowCenter": [40, 500], "WindowWidth": [400, 2000]}
    path = save(
        dicom(((hounsfield + 1024) // 2).astype(np.int16), **header, **window), project / "x"
    )
    assert_shows(path, np.array([expected]))


def test_a_voi_lookup_table(project):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 8])
    table.add_new("LUTData", "US", list(range(255, -1, -1)))
    assert_shows(save(dicom(RAMP, VOILUTSequence=[table]), project / "x"), 255 - RAMP)


def test_colour_dicom(project):
    assert_shows(save(dicom(COLOUR, "RGB"), project / "rgb"), COLOUR)
    ycbcr = np.asarray(Image.fromarray(COLOUR).convert("YCbCr"))
    assert_shows(save(dicom(ycbcr, "YBR_FULL"), project / "ybr"), COLOUR, within=3)
    palette = dicom(RAMP, "PALETTE COLOR")
    for channel, name in enumerate(("Red", "Green", "Blue")):
        palette.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        entries = COLOUR[0, :, channel].astype("<u2") * 257
        palette.add_new(f"{name}PaletteColorLookupTableData", "OW", entries.tobytes())
    assert_shows(save(palette, project / "palette"), COLOUR[:1].repeat(32, axis=0))


@pytest.mark.parametrize(
    "syntax", ["RLELossless", "JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless"]
)
def test_compressed_dicom(project, syntax):
    reader, change, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(save(dicom(RAMP.astype(np.uint16) * 16, bits=12), project / "plain")))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(project / "packed"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert (project / "packed").stat().st_size < (project / "plain").stat().st_size
    assert_shows(project / "packed", RAMP)


def test_dicom_without_a_preamble(project):
    dataset = dicom(RAMP)
    del dataset.file_meta
    dataset.save_as(project / "IM0001", implicit_vr=True, little_endian=True)
    assert is_image(project / "IM0001")
    assert_shows(project / "IM0001", RAMP)


@pytest.mark.parametrize("name", ["stack.dcm", "stack.tif"])
def test_many_frames_are_refused_unless_one_is_chosen(project, name):
    frames, path = np.stack([RAMP // 4, RAMP // 2, RAMP]), project / name
    if name.endswith("dcm"):
        save(dicom(frames), path)
    else:
        first, *rest = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest)
    for frame in (None, 3):
        with pytest.raises(FedlensError, match=f"{name}: it has 3 frames.*data.image.frame"):
            load_image(path, frame)
    assert_shows(path, RAMP, frame=2)
    assert_shows(path, RAMP // 2, frame="middle")


def png_claiming(side):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("large.png", png_claiming(9000), "limit of 80 megapixels"),
        ("huge.png", png_claiming(100_000), "limit of 80 megapixels"),
        ("cut.png", png_claiming(10), "replace or remove"),
        ("page.jpg", b"<html>", "not an image"),
        ("empty.dcm", b"", "not an image"),
        ("brain.nrrd", b"", "read from NIfTI and DICOM only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_named(project, name, content, message):
    (project / name).write_bytes(content)
    with pytest.raises(FedlensError, match=f"{name}.*{message}"):
        load_image(project / name)


def test_an_oversized_dicom_is_refused_from_its_header(project):
    dataset = dicom(RAMP)
    dataset.Rows = dataset.Columns = 60_000
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    with pytest.raises(FedlensError, match="limit of 80 megapixels"):
        load_image(save(dataset, project / "x"))


def test_only_crop_loses_the_edges_and_only_pad_adds_black():
    wide = np.full((16, 48, 3), 100, np.uint8)
    wide[:, :8] = 255
    fitted = {
        fit: fit_square(wide, ImageSettings(size=16, fit=fit)) for fit in ("resize", "pad", "crop")
    }
    assert {fit: (x.min(), x.max()) for fit, x in fitted.items()} == {
        "resize": (100, 255), "pad": (0, 255), "crop": (100, 100),
    }  # fmt: skip


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colour_is_scaled_by_the_depth_in_use(project, suffix, bits):
    deep = (COLOUR / 255 * (2**bits - 1)).round().astype(np.uint16)
    cv2.imwrite(f"x.{suffix}", deep[..., ::-1])
    assert_shows(project / f"x.{suffix}", COLOUR)


def test_deep_colour_is_turned_upright(project):
    exif = Image.Exif()
    exif[0x0112] = 6
    deep = np.rot90(COLOUR)[..., ::-1].astype(np.uint16) * 257
    tags = [np.frombuffer(exif.tobytes()[6:], np.uint8)]
    cv2.imwriteWithMetadata("x.png", deep, [cv2.IMAGE_METADATA_EXIF], tags)
    assert_shows(project / "x.png", COLOUR)


def test_white_is_zero(project):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save("x.tif", tiffinfo={262: 0})
    assert_shows(project / "x.tif", 255 - RAMP)


def table_of(entries, first, depth, form):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first, depth])
    item.add_new("LUTData", "OW", np.asarray(entries).astype(form).tobytes())
    return [item]


DEEP = RAMP.astype(np.uint16) * 16
DIM = RAMP // 2
INVERTING = 255 - np.arange(4096) // 16
GREY_DICOM = {
    "inverse": (RAMP, {"PresentationLUTShape": "INVERSE"}, 255 - RAMP),
    "inverse, said twice": (
        RAMP,
        {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
        255 - RAMP,
    ),
    "identity rescale": (DIM, {"RescaleSlope": 1, "RescaleIntercept": 0}, DIM),
    "entries of one byte": (DEEP, {"VOILUTSequence": table_of(INVERTING, 0, 8, "u1")}, 255 - RAMP),
    "entries of two bytes": (
        DEEP,
        {"VOILUTSequence": table_of(INVERTING, 0, 8, "<u2")},
        255 - RAMP,
    ),
    "a modality table": (
        DEEP + 100,
        {"ModalityLUTSequence": table_of(INVERTING * 200, 100, 16, "<u2")},
        255 - RAMP,
    ),
    "a presentation table": (
        RAMP,
        {"PresentationLUTSequence": table_of(np.arange(256)[::-1] * 257, 0, 16, "<u2")},
        255 - RAMP,
    ),
}


@pytest.mark.parametrize("name", GREY_DICOM)
def test_grey_dicom_as_a_viewer_shows_it(project, name):
    stored, header, expected = GREY_DICOM[name]
    assert_shows(save(dicom(stored, **header), project / "x"), expected)


def test_padding_is_black_and_outside_the_range(project):
    dataset = dicom(np.array([[-2000, -1990, 100, 150, 200]], np.int16))
    dataset.add_new("PixelPaddingValue", "US", 2**16 - 2000)
    dataset.add_new("PixelPaddingRangeLimit", "SS", -1990)
    assert_shows(save(dataset, project / "x"), np.array([[0, 0, 0, 128, 255]]))


@pytest.mark.parametrize("header", [{"PixelAspectRatio": [2, 1]}, {"PixelSpacing": [0.5, 0.25]}])
def test_tall_pixels_are_made_square(project, header):
    assert_shows(save(dicom(RAMP, **header), project / "x"), RAMP.repeat(2, axis=0))


def test_12_bit_jpeg(project, monkeypatch):
    """A flat block of 8 by 8, by hand: its DC term of 8 x 1024 lies above the middle level."""
    segments = {
        0xDB: b"\0" + b"\1" * 64,
        0xC1: b"\x0c\0\x08\0\x08\1\1\x11\0",
        0xC4: b"".join(bytes([kind, 1, *[0] * 15, code]) for kind, code in ((0, 14), (16, 0))),
        0xDA: b"\1\1\0\0\x3f\0",
    }
    head = b"".join(struct.pack(">BBH", 255, m, len(s) + 2) + s for m, s in segments.items())
    dataset = dicom(np.zeros((8, 8), np.uint16), bits=12, WindowCenter=2048, WindowWidth=4096)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    dataset.PixelData = encapsulate([b"\xff\xd8" + head + b"\x40\x00\xff\xd9"])
    dataset["PixelData"].VR = "OB"
    assert_shows(save(dataset, project / "x"), np.full((8, 8), 191))
    monkeypatch.setattr(formats, "find_spec", lambda _: None)
    with pytest.raises(FedlensError, match=r"12-bit JPEG.*fedlens\[gpl\]"):
        load_image(project / "x")


def test_a_dicom_image_that_is_cut_short_is_a_fault(project):
    path = save(dicom(RAMP), project / "x.dcm")
    path.write_bytes(path.read_bytes()[: -RAMP.size - 15])
    with pytest.raises(FedlensError, match="replace or remove"):
        load_image(path)


@pytest.mark.parametrize("hot", [1400, 5000, 65535])
@pytest.mark.parametrize("name", ["x.png", "x.tif", "x.dcm"])
def test_a_few_hot_pixels_do_not_darken_an_image(project, name, hot):
    deep = (RAMP / 255 * 1023).round().astype(np.uint16)
    deep[:3, -1] = hot
    save(dicom(deep), project / name) if name.endswith("dcm") else Image.fromarray(deep).save(name)
    assert_shows(project / name, RAMP)


def test_ct_with_an_offset_has_one_window_whatever_the_slice_shows(project):
    for units, expected in (([-3024, -1024, 0, 1500], [0, 0, 128, 255]), ([-100, 60], [115, 135])):
        Image.fromarray((np.array([units]) + 2**15).astype(np.uint16)).save("x.png")
        assert_shows(project / "x.png", np.array([expected]))


def test_any_other_large_offset_leaves_the_contrast(project):
    Image.fromarray(RAMP.astype(np.uint16) * 4 + 20_000).save("x.png")
    assert_shows(project / "x.png", RAMP)


@pytest.mark.parametrize("name", ["x.png", "x.dcm"])
def test_a_window_is_for_deep_images_without_their_own(project, name):
    deep = np.array([[0, 100, 150, 355, 900]], np.uint16)
    save(dicom(deep), project / name) if name.endswith("dcm") else Image.fromarray(deep).save(name)
    assert_shows(project / name, np.array([[0, 0, 50, 255, 255]]), window=(100, 355))
    assert_shows(save(dicom(RAMP), project / "plain"), RAMP, window=(100, 355))


@pytest.mark.parametrize("name", ["x.tif", "x.dcm"])
def test_values_that_are_no_numbers_spoil_no_other_pixel(project, name):
    values = np.array([[np.nan, 5, 6, 10, np.inf, -np.inf]], np.float32)
    if name.endswith("dcm"):
        dataset = dicom(np.zeros(values.shape, np.uint16), BitsAllocated=32)
        del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
        dataset.FloatPixelData = values.tobytes()
        save(dataset, project / name)
    else:
        Image.fromarray(values).save(name)
    assert_shows(project / name, np.array([[0, 0, 51, 255, 255, 0]]))


@pytest.mark.parametrize("step", [1, -1])
def test_a_tiffs_thumbnail_is_no_frame(project, step):
    first, second = [Image.fromarray(RAMP), Image.fromarray(RAMP[::4, ::4])][::step]
    first.save("x.tif", save_all=True, append_images=[second])
    for frame in (None, "middle"):
        assert_shows(project / "x.tif", RAMP, frame=frame)


ANCILLARY = {
    "localizer": {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
    "topogram": {"SeriesDescription": "Topogram 0.6 T20f"},
    "protocol": {"SeriesDescription": "Patient Protocol"},
    "capture": {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
}


def write_studies(root, kinds):
    for number in range(12):
        for at, (name, header) in enumerate(kinds.items()):
            study = {"StudyInstanceUID": f"1.{number}", "PatientID": f"P{number}", "Modality": "CT"}
            path = root / "ab"[number % 2] / f"{name}{number}.dcm"
            write_dicom(path, 9 * number + at, SOPClassUID=uid.CTImageStorage, **study, **header)
    return cohort_of(root, {"data.duplicates": "exact"})


def test_a_studys_ancillary_pictures_are_left_out(project):
    cohort = write_studies(project / "x", ANCILLARY | {"axial": {"SeriesDescription": "Low dose"}})
    assert cohort.manifest["image_id"].str.contains("axial").tolist() == [True] * 12
    assert len(cohort.audit.left_out) == 48


@pytest.mark.parametrize("kind", ["localizer", "capture"])
def test_they_are_the_samples_where_there_is_nothing_else(project, kind):
    assert len(write_studies(project / "x", {kind: ANCILLARY[kind]}).manifest) == 12
