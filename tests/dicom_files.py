import numpy as np
from pydicom import Dataset, FileMetaDataset, uid


def dicom(pixels, photometric="MONOCHROME2", bits=None, **header):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    # A random one would change the file's digest, and with it the split, from run to run.
    dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[pixels.tobytes().hex(), str(header)])
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.update(header)
    return dataset


def save(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_dicom(path, seed, **header):
    pixels = np.random.default_rng(seed).integers(4096, size=(32, 32), dtype=np.uint16)
    return save(dicom(pixels, bits=12, **header), path)
