"""Records as the batches of Lightning, against dicts."""

import warnings
from typing import Annotated

import pytest
import torch
from needs import needed
from support import BUILDERS, Mixed, assert_rows, ids_of
from torch import Tensor
from torch.utils.data import DataLoader

from typedtd import NonTensor, TensorDict, TypedTensorDict, Unbatched

lightning = needed("lightning")


class Sample(TypedTensorDict):
    """What comes first does not tell the number of rows."""

    table: Annotated[Tensor, Unbatched, "5"]
    note: NonTensor[str]
    x: Annotated[Tensor, torch.float32, "3"]
    y: Annotated[Tensor, torch.float32, ""]


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(3, 1), []

    def loss(self, batch):
        self.seen.append(batch)
        return (self.layer(batch["x"])[:, 0] - batch["y"]).square().mean()

    def training_step(self, batch):
        self.log("train", loss := self.loss(batch), on_step=False, on_epoch=True)
        return {"loss": loss} if type(batch) is dict else TensorDict(loss=loss)

    def validation_step(self, batch):
        losses = {"valid": self.loss(batch)}
        self.log_dict(losses if type(batch) is dict else TensorDict(losses))

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def trainer(tmp_path):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": False}
    return lambda **more: lightning.Trainer(default_root_dir=tmp_path, **quiet, **options, **more)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("typed", [True, False])
def test_epochs_are_weighted_by_rows(trainer, typed, precision):
    def fitted(rows):
        net, own = Net(), trainer(precision=precision)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*ambiguous collection")
            own.fit(net, DataLoader(rows, batch_size=4), DataLoader(rows, batch_size=5))
        return net, (dict(own.callback_metrics), net.layer.weight)

    record = Sample.rand([11], note=[f"row {n}" for n in range(11)])
    net, ours = fitted(record if typed else record.to_tensordict())
    other, theirs = fitted([{"x": row.x, "y": row.y} for row in record])
    assert ours[0].keys() == {"train", "valid"}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for batch, dicts in zip(net.seen, other.seen, strict=True):
        assert isinstance(batch, Sample if typed else TensorDict)
        assert batch.batch_size == dicts["y"].shape and batch["x"].dtype is dicts["x"].dtype
        rows = [int(note.removeprefix("row ")) for note in batch["note"]]
        assert batch["y"].equal(record.y[rows].to(batch["y"].dtype))


@pytest.mark.parametrize("kind", ["typed", "plain", "packed", "lazy"])
def test_every_kind_of_field_arrives(trainer, kind):
    batches = trainer().predict(Net(), DataLoader(BUILDERS[kind](ids_of(5)), batch_size=3))
    assert_rows(torch.cat(batches), ids_of(5))


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_precision_plugin_casts_every_floating_tensor(kind):
    plugin = lightning.pytorch.plugins.DoublePrecision()
    [cast] = plugin.convert_input([BUILDERS[kind](ids_of(3))])
    assert isinstance(cast, TensorDict if "plain" in kind else Mixed) and cast.batch_size == (3,)
    doubles = [cast["wide"], cast["inner", "x"], cast["turned"], cast["table"]]
    assert {tensor.dtype for tensor in doubles} == {torch.float64}
    assert cast["tokens"].dtype is torch.int64 and cast["note"][2] == "row 2"
    assert cast["crowd"].batch_size == (3, 3) and cast["tag"] == "shared"


def test_batch_transfer():
    record = BUILDERS["typed"](ids_of(3))
    moved = Net().transfer_batch_to_device({"a": [record]}, torch.device("meta"), 0)["a"][0]
    assert type(moved) is Mixed and moved.inner.x.is_meta and moved.note == record.note


def test_the_package_pytorch_lightning():
    record = Sample.rand([2], note="a")
    assert needed("pytorch_lightning.utilities.data").extract_batch_size(record) == 2
