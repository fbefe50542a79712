"""Vision functions that a dry run must accept."""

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


class Objects(TypedTensorDict):
    boxes: Annotated[Tensor, torch.float32, "~objects 4"]
    scores: Annotated[Tensor, torch.float32, "~objects"]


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
    def forward(self, image: Pixels) -> Annotated[Tensor, torch.float32, "batch 5 height width"]:
        full = self.stem(image).relu()
        half = self.down1(full).relu()
        hidden = torch.cat([self.up2(self.down2(half).relu()), half], 1)
        return self.head(torch.cat([self.up1(hidden), full], 1))

    @checked
    def loss(self, scene: Scene) -> Scalar:
        return functional.cross_entropy(self(scene.image), scene.classes)


class SmallNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
        )
        self.head = nn.Linear(16 * 5 * 5, 10)

    @checked
    def forward(self, photo: Annotated[Photo, "batch"]) -> Logits:
        return self.head(self.convs(photo.image / 255).flatten(1))


class PatchEmbedding(nn.Module):
    def __init__(self, size: int, patch: int, units: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(3, units, patch, stride=patch)
        self.summary = nn.Parameter(torch.zeros(1, 1, units))
        self.positions = nn.Parameter(torch.zeros(1, (size // patch) ** 2 + 1, units))

    @checked
    def forward(
        self, image: Annotated[Tensor, torch.float32, "batch 3 size size"]
    ) -> Annotated[Tensor, torch.float32, "batch _ _"]:
        patches = self.project(image).flatten(2).mT
        return torch.cat([self.summary.expand(len(image), -1, -1), patches], 1) + self.positions


@example
def tiny_patch_embedding(size: int) -> PatchEmbedding:
    return PatchEmbedding(size, patch=4, units=12)


@checked
def normalize(photo: Annotated[Photo, "batch"]) -> Pixels:
    return (photo.image / 255 - MEAN[:, None, None]) / STD[:, None, None]


@checked
def patchify(image: Pixels) -> Annotated[Tensor, torch.float32, "batch _ 768"]:
    batch, channels, height, width = image.shape
    grid = image.reshape(batch, channels, height // 16, 16, width // 16, 16)
    return grid.permute(0, 2, 4, 3, 5, 1).reshape(batch, -1, 16 * 16 * channels)


@checked
def train_step(photo: Photo, model: nn.Module, lr: float = 0.1) -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    loss = functional.cross_entropy(model(photo.image / 255), photo.label, label_smoothing=0.1)
    loss.backward()
    optimizer.step()
    return loss.item()


@checked
def predict(photo: Annotated[Photo, "batch"], model: nn.Module) -> Annotated[Prediction, "batch"]:
    image = photo.image / 255
    confidence, label = (model(image) + model(image.flip(-1))).div(2).softmax(-1).max(-1)
    return Prediction(label=label, confidence=confidence)


@checked
def top_five_accuracy(
    photo: Annotated[Photo, "batch"], logits: Annotated[Tensor, torch.float32, "batch classes"]
) -> Scalar:
    return (logits.topk(5).indices == photo.label[:, None]).any(1).float().mean()


@checked
def mixup(photo: Annotated[Photo, "batch"]) -> tuple[Pixels, Logits]:
    share = torch.rand(len(photo))
    other = photo[torch.randperm(len(photo))]
    image = torch.lerp(photo.image / 255, other.image / 255, share.view(-1, 1, 1, 1))
    first, second = functional.one_hot(photo.label, 10), functional.one_hot(other.label, 10)
    return image, first * (1 - share[:, None]) + second * share[:, None]


@checked
def random_crop(
    photo: Annotated[Photo, "batch"],
) -> Annotated[Tensor, torch.uint8, "batch 3 24 24"]:
    height, width = photo.image.shape[-2:]
    top, left = (height - 24) // 2, (width - 24) // 2
    if photo.stage == "train":
        top, left = int(torch.randint(height - 23, ())), int(torch.randint(width - 23, ()))
    return photo.image[..., top : top + 24, left : left + 24]


@checked
def pairwise_iou(
    first: Annotated[Tensor, torch.float32, "n 4"], second: Annotated[Tensor, torch.float32, "m 4"]
) -> Annotated[Tensor, torch.float32, "n m"]:
    low = torch.maximum(first[:, None, :2], second[None, :, :2])
    high = torch.minimum(first[:, None, 2:], second[None, :, 2:])
    overlap = (high - low).clamp(min=0).prod(-1)
    first_area = (first[:, 2:] - first[:, :2]).prod(-1)
    second_area = (second[:, 2:] - second[:, :2]).prod(-1)
    return overlap / (first_area[:, None] + second_area[None] - overlap)


@checked
def confident_boxes(objects: Objects, threshold: float = 0.5) -> list[Tensor]:
    return [row.boxes[row.scores > threshold] for row in objects]


@checked
def dice_loss(
    scene: Annotated[Scene, "batch"],
    logits: Annotated[Tensor, torch.float32, "batch 5 height width"],
) -> Scalar:
    truth = functional.one_hot(scene.classes, 5).permute(0, 3, 1, 2)
    probs = logits.softmax(1)
    return 1 - (2 * (probs * truth).sum((2, 3)) / (probs + truth).sum((2, 3))).mean()


@checked
def depth_loss(
    scene: Annotated[Scene, "batch"],
    predicted: Annotated[Tensor, torch.float32, "batch 1 height width"],
) -> Scalar:
    if scene.distance is None:
        return predicted.new_zeros(())
    valid = scene.distance > 0
    return functional.l1_loss(predicted[:, 0][valid], scene.distance[valid])


@checked
def confusion(
    photo: Annotated[Photo, "batch"], logits: Logits
) -> Annotated[Tensor, torch.int64, "10 10"]:
    return torch.bincount(photo.label * 10 + logits.argmax(1), minlength=100).view(10, 10)


@checked
def hardest_triplets(photo: Annotated[Photo, "batch"], embedded: Embeddings) -> Scalar:
    distance = (embedded[:, None] - embedded[None]).square().sum(-1)
    same = photo.label[:, None] == photo.label[None]
    positive = (distance * same).amax(1)
    negative = distance.masked_fill(same, 1e9).amin(1)
    return (positive - negative + 0.2).relu().mean()


@checked
def contrastive_loss(first: Embeddings, second: Embeddings, temperature: float) -> Scalar:
    scores = functional.normalize(first) @ functional.normalize(second).T / temperature
    match = torch.arange(len(first))
    return (functional.cross_entropy(scores, match) + functional.cross_entropy(scores.T, match)) / 2


@checked
def adversarial(photo: Annotated[Photo, "batch"], model: nn.Module, radius: float) -> Pixels:
    image = (photo.image / 255).requires_grad_()
    (gradient,) = torch.autograd.grad(functional.cross_entropy(model(image), photo.label), image)
    return (image + radius * gradient.sign()).clamp(0, 1).detach()


@checked
def upscale(maps: Maps) -> Annotated[Tensor, torch.float32, "batch _ _ _"]:
    return functional.pixel_shuffle(functional.group_norm(maps, 8), 2)


@checked
def gaussian_heatmaps(
    image: Pixels, points: Annotated[Tensor, torch.float32, "batch joints 2"]
) -> Annotated[Tensor, torch.float32, "batch joints height width"]:
    height, width = image.shape[-2:]
    dy = torch.arange(height).view(1, 1, -1, 1) - points[..., 1, None, None]
    dx = torch.arange(width).view(1, 1, 1, -1) - points[..., 0, None, None]
    return torch.exp(-(dx.square() + dy.square()) / 8)


@checked
def total_variation(image: Annotated[Tensor, torch.float32, "... height width"]) -> Scalar:
    return image.diff(dim=-1).abs().mean() + image.diff(dim=-2).abs().mean()


@checked
def classify_clips(clips: Annotated[Photo, "batch frames"], model: nn.Module) -> Logits:
    logits = model(clips.flatten().image / 255)
    return logits.unflatten(0, clips.batch_size).mean(1)


@checked
def contact_sheet(photo: Photo) -> Annotated[Tensor, torch.uint8, "_ _ 3"]:
    rows = [torch.cat(list(part), -1) for part in photo.image[:16].split(4)]
    return torch.cat(rows, -2).permute(1, 2, 0)
