"""`auto` beside a U-Net that is given the same time, as a case of `make acceptance`."""

import copy
import math
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

import fedlens
from benchmarks.common import scratch_project
from benchmarks.masks import BY_FRAME, trained

SIZE, BATCH, RATE, VALIDATIONS = 192, 8, 0.001, 4


def unet() -> Iterator[bool]:
    """No target. Run it by itself, since `auto` is timed from an empty cache."""
    decoder = {"train.strategy": "auto", "train.rounds": 20}
    for masks, more in ((10, {}), (10, decoder), (50, {}), (None, {})):
        settings = {"data.split.train_images": masks, "data.partition.kind": "site"} | more
        with scratch_project():
            began = time.perf_counter()
            run = trained({"clinicdb": "cvc-clinicdb"}, BY_FRAME | settings)
            seconds, manifest = time.perf_counter() - began, run.manifest
            print(fedlens.audit_membership(run, replies=False))
        theirs, epochs = unet_dice(manifest, seconds)
        print(
            f"{manifest['split'].eq('train').sum()} masks, {seconds:.0f} s: Dice "
            f"{run.metrics['test/dice']:.3f}; U-Net {theirs:.3f} after {epochs:.0f} epochs",
            flush=True,
        )
    yield True


def unet_dice(manifest: pd.DataFrame, seconds: float) -> tuple[float, float]:
    """Train a U-Net with an ImageNet ResNet-18, and return its test Dice and its epochs.

    It gets the whole time for training and validation. Reading and testing come on top.
    """
    import segmentation_models_pytorch as smp

    torch.manual_seed(0)
    train, val, test = (_read(manifest[manifest["split"] == s]) for s in ("train", "val", "test"))
    network = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True)
    network = network.to(memory_format=torch.channels_last)
    optimizer, dice_loss = torch.optim.AdamW(network.parameters()), smp.losses.DiceLoss("binary")
    small = torch.cat(
        [functional.interpolate(mask, (SIZE, SIZE), mode="area") for mask in train[1]]
    )
    began, steps, tried = time.perf_counter(), 0, list[tuple[float, torch.nn.Module]]()
    while len(tried) < VALIDATIONS:
        done = min((time.perf_counter() - began) / seconds, 1)
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * done)) / 2
        rows = torch.randperm(len(small))[:BATCH]
        both = torch.cat([train[0][rows], small[rows]], dim=1).rot90(steps % 4, (2, 3))
        images, masks = (both.flip(3) if steps % 8 > 3 else both).split([3, 1], dim=1)
        logits = network.train()(images)
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(logits, masks) + dice_loss(logits, masks)
        loss.backward()
        optimizer.step()
        steps += 1
        if done >= (len(tried) + 1) / VALIDATIONS:
            tried.append((_dice(network, *val), copy.deepcopy(network)))
    return _dice(max(tried, key=lambda pair: pair[0])[1], *test), steps * BATCH / len(small)


def _read(rows: pd.DataFrame) -> tuple[Tensor, list[Tensor]]:
    """Return the normalised images, and their masks at their own size."""
    images = np.array([Image.open(p).convert("RGB").resize((SIZE, SIZE)) for p in rows["path"]])
    scaled = (images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    masks = (np.array(Image.open(path).convert("L")) > 127 for path in rows["masks"])
    return (
        torch.tensor(scaled).float().permute(0, 3, 1, 2),
        [torch.tensor(mask).float()[None, None] for mask in masks],
    )


@torch.no_grad()
def _dice(network: torch.nn.Module, images: Tensor, masks: list[Tensor]) -> float:
    scores = []
    for image, mask in zip(images.split(1), masks, strict=True):
        drawn = functional.interpolate(network.eval()(image), mask.shape[2:], mode="bilinear") > 0
        scores.append(float(2 * (drawn * mask).sum() / (drawn.sum() + mask.sum())))
    return float(np.mean(scores))
