"""Vision functions with one mistake each, on the marked line."""

from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

from typedtd import MetaData, TypedTensorDict, checked, example

Scalar = Annotated[Tensor, torch.float32, ""]
Pixels = Annotated[Tensor, torch.float32, "batch 3 height width"]
Maps = Annotated[Tensor, torch.float32, "batch channels height width"]
Logits = Annotated[Tensor, torch.float32, "batch 10"]
Embeddings = Annotated[Tensor, torch.float32, "batch features"]

MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])


class Photo(TypedTensorDict):
    image: Annotated[Tensor, torch.uint8, "3 height width"]
    label: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=10)]
    stage: MetaData[str] = "train"


class Scene(TypedTensorDict):
    image: Annotated[Tensor, torch.float32, "3 height width"]
    classes: Annotated[Tensor, torch.int64, "height width", Interval(ge=0, lt=5)]
    distance: Annotated[Tensor, torch.float32, "height width"] | None = None


class Prediction(TypedTensorDict):
    label: Annotated[Tensor, torch.int64, ""]
    confidence: Scalar


@example("model")
def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.down1 = nn.Conv2d(4, 8, 3, stride=2, padding=1)
        self.down2 = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.up2 = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.up1 = nn.ConvTranspose2d(16, 4, 2, stride=2)
        self.head = nn.Conv2d(8, 5, 1)

    @checked
    def segment(self, scene: Scene) -> Tensor:
        full = self.stem(scene.image).relu()
        half = self.down1(full).relu()
        hidden = torch.cat([self.up2(self.down2(half).relu()), half], 1)
        return self.head(self.up1(hidden) + full)  # mistake

    @checked
    def encode(self, scene: Scene) -> Tensor:
        hidden = self.stem(scene.image).relu()
        hidden = self.down2(hidden).relu()  # mistake
        return self.down1(hidden)


class SmallNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
        )
        self.head = nn.Linear(16 * 5 * 5, 10)

    @checked
    def classify(self, image: Annotated[Tensor, torch.float32, "batch 3 32 32"]) -> Logits:
        hidden = self.convs(image).flatten(2)
        return self.head(hidden)  # mistake


class PatchEmbedding(nn.Module):
    def __init__(self, size: int, patch: int, units: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(3, units, patch, stride=patch)
        self.summary = nn.Parameter(torch.zeros(1, 1, units))
        self.positions = nn.Parameter(torch.zeros(1, (size // patch) ** 2 + 1, units))

    @checked
    def with_summary(self, image: Annotated[Tensor, torch.float32, "batch 3 size size"]) -> Tensor:
        patches = self.project(image).flatten(2).mT
        tokens = torch.cat([self.summary, patches], 1)  # mistake
        return tokens + self.positions


@example
def tiny_patch_embedding(size: int) -> PatchEmbedding:
    return PatchEmbedding(size, patch=4, units=12)


@checked
def standardize(photo: Annotated[Photo, "batch"]) -> Pixels:
    image = photo.image / 255
    return (image - MEAN) / STD  # mistake


@checked
def raw_loss(photo: Photo, model: nn.Module) -> Scalar:
    image = photo.image.flip(-1)
    logits = model(image)  # mistake
    return functional.cross_entropy(logits, photo.label)


@checked
def classify_decoded(
    image: Annotated[Tensor, torch.uint8, "batch height width 3"], model: nn.Module
) -> Logits:
    return model(image / 255)  # mistake


@checked
def accuracy(photo: Annotated[Photo, "batch"], logits: Logits) -> Scalar:
    best = logits.argmax(1, keepdim=True)
    right = best == photo.label  # mistake
    return right.float().mean()


@checked
def brighten(photo: Photo, gain: float = 1.2) -> Photo:
    brighter = (photo.image * gain).clamp(0, 255)
    photo.image = brighter  # mistake
    return photo


@checked
def blend(first: Pixels, second: Pixels) -> Pixels:
    share = torch.rand(len(first))
    return share * first + (1 - share) * second  # mistake


@checked
def foreground_loss(
    scene: Annotated[Scene, "batch"], logits: Annotated[Tensor, torch.float32, "batch height width"]
) -> Scalar:
    foreground = scene.classes > 0
    return functional.binary_cross_entropy_with_logits(logits, foreground)  # mistake


@checked
def depth_error(
    scene: Annotated[Scene, "batch"],
    predicted: Annotated[Tensor, torch.float32, "batch 1 height width"],
) -> Scalar:
    assert scene.distance is not None
    error = predicted - scene.distance  # mistake
    return error.abs().mean()


@checked
def soft_overlap(
    scene: Annotated[Scene, "batch"],
    logits: Annotated[Tensor, torch.float32, "batch 5 height width"],
) -> Scalar:
    truth = functional.one_hot(scene.classes, 5)
    overlap = logits.softmax(1) * truth  # mistake
    return overlap.mean()


@checked
def resize_to_image(
    scene: Annotated[Scene, "batch"],
    coarse: Annotated[Tensor, torch.float32, "batch 5 rows columns"],
) -> Annotated[Tensor, torch.float32, "batch 5 height width"]:
    width, height = scene.image.shape[-2:]
    return functional.interpolate(coarse, size=(height, width), mode="bilinear")  # mistake


@checked
def excite(maps: Maps) -> Maps:
    gate = maps.mean((2, 3)).sigmoid()
    return maps * gate  # mistake


@checked
def most_likely(logits: Logits) -> Annotated[Prediction, "batch"]:
    label, confidence = logits.softmax(-1).max(-1)
    return Prediction(label=label, confidence=confidence)  # mistake


@checked
def box_centers(
    boxes: Annotated[Tensor, torch.float32, "n 4"],
) -> Annotated[Tensor, torch.float32, "n 2"]:
    left, top, right, bottom = boxes.unbind(1)
    return torch.stack([(left + right) / 2, (top + bottom) / 2])  # mistake


@checked
def unit_length(embedded: Embeddings) -> Embeddings:
    length = embedded.norm(dim=1)
    return embedded / length  # mistake


@checked
def blur(image: Pixels) -> Pixels:
    kernel = torch.full((3, 1, 3, 3), 1 / 9)
    return functional.conv2d(image, kernel, groups=3)  # mistake


@checked
def warp(image: Pixels, flow: Annotated[Tensor, torch.float32, "batch 2 height width"]) -> Pixels:
    return functional.grid_sample(image, flow.tanh(), align_corners=False)  # mistake


@checked
def evaluate(photo: Photo, model: nn.Module) -> float:
    inputs = photo.exclude("label")
    best = model(inputs["image"] / 255).argmax(1)
    return (best == inputs["label"]).float().mean().item()  # mistake


@checked
def classify_first(photo: Photo, model: nn.Module) -> int:
    image = photo[0].image / 255
    logits = model(image)  # mistake
    return int(logits.argmax())


@checked
def center_crop(scene: Scene) -> Scene:
    image = scene.image[..., 1:-1, 1:-1]
    return Scene(image=image, classes=scene.classes, batch_size=scene.batch_size)  # mistake


@checked
def gram_matrix(maps: Maps) -> Annotated[Tensor, torch.float32, "batch channels channels"]:
    flat = maps.flatten(2)
    return flat.mT @ flat / flat.shape[-1]  # mistake
