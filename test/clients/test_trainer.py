"""Records as the dataset and as the batch of Hugging Face's Trainer, against lists of dicts."""

from typing import Annotated

import numpy as np
import pytest
import torch
from needs import needed
from torch import Tensor

import typedtd
from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict, Unbatched

accelerate, transformers = needed("accelerate"), needed("transformers")

ROWS = 11


class Context(TypedTensorDict):
    shift: Annotated[Tensor, torch.float32, ""]


class Sample(TypedTensorDict):
    table: Annotated[Tensor, Unbatched, "5"]
    note: NonTensor[str]
    source: MetaData[str]
    x: Annotated[Tensor, torch.float32, "3"]
    labels: Annotated[Tensor, torch.float32, ""]
    context: Context
    tokens: Annotated[Tensor, torch.int64, "~length"]


@pytest.fixture(params=["typed", "plain"])
def samples(request):
    record = Sample.rand(
        [ROWS],
        note=[f"row {n}" for n in range(ROWS)],
        source="here",
        dims={"length": [1 + n % 4 for n in range(ROWS)]},
    )
    return record if request.param == "typed" else record.to_tensordict()


class Net(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1)

    def forward(self, x, labels):
        logits = super().forward(x)[:, 0]
        return {"loss": (logits - labels).square().mean(), "logits": logits}


class NestedNet(Net):
    def forward(self, x, labels, context, **others):
        return super().forward(x + context["shift"][:, None], labels)


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(model, rows, cls=transformers.Trainer, collator=None, **options):
        """All that training, evaluating and predicting give."""
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            learning_rate=0.05,
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = cls(model, arguments, collator, train_dataset=rows, eval_dataset=rows)
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        predictions, labels, metrics = trainer.predict(rows)
        return losses, metrics["test_loss"], predictions, labels, list(model.parameters())

    yield run
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def dicts_of(record, *keys):
    return [(row.select(*keys) if keys else row).to_dict() for row in record]


def test_default_arguments_drop_the_unused_columns(outcome, samples):
    ours = outcome(Net(), samples)
    assert_same(ours, outcome(Net(), dicts_of(samples)))
    assert ours[2].shape == (ROWS,)


def test_a_list_of_records_and_worker_processes(outcome, samples):
    expected = outcome(Net(), dicts_of(samples))
    assert_same(outcome(Net(), list(samples)), expected)
    assert_same(outcome(Net(), samples, dataloader_num_workers=1), expected)


def test_the_default_collator_skips_strings(outcome, samples):
    keys, options = ("note", "source", "x", "labels"), {"remove_unused_columns": False}
    ours = outcome(Net(), samples.select(*keys), **options)
    assert_same(ours, outcome(Net(), dicts_of(samples, *keys), **options))


@pytest.mark.parametrize("removing", [True, False])
@pytest.mark.parametrize("collator", [None, typedtd.collate, torch.utils.data.default_collate])
def test_nested_records_and_records_as_batches(outcome, samples, collator, removing):
    rows = samples.exclude("tokens") if collator is None else samples
    dicts = dicts_of(samples, "x", "labels", "context")
    expected = outcome(NestedNet(), dicts, collator=torch.utils.data.default_collate)
    ours = outcome(NestedNet(), rows, collator=collator, remove_unused_columns=removing)
    assert_same(ours, expected)


class WholeNet(Net):
    def forward(self, batch):
        return super().forward(batch["x"], batch["target"])


class WholeTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.seen.append(inputs)
        outputs = model(inputs)
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]


def test_a_model_that_takes_the_record_whole(outcome, samples, monkeypatch):
    class Whole(Sample):
        target: Tensor

    values = samples.exclude("labels").set("target", samples["labels"])
    record = Whole.parse(values, labels=samples["labels"]) if type(samples) is Sample else values
    monkeypatch.setattr(WholeTrainer, "seen", [], raising=False)
    options = {"label_names": ["target"], "remove_unused_columns": False}
    ours = outcome(WholeNet(), record, WholeTrainer, typedtd.collate, **options)
    assert_same(ours, outcome(Net(), dicts_of(samples)))
    for batch in WholeTrainer.seen:
        rows = [int(note.removeprefix("row ")) for note in batch["note"]]
        assert type(batch) is type(record)
        typedtd.assert_close(batch, record[rows])


def test_no_column_is_dropped_if_all_would_be(samples):
    collator = transformers.trainer_utils.RemoveColumnsCollator(typedtd.collate, ["batch"])
    typedtd.assert_close(collator(samples[:2]), samples[:2])


def test_records_as_labels_and_logits(outcome, samples):
    class Paired(Net):
        def forward(self, x, context):
            outputs = super().forward(x, context["shift"])
            logits = {"y": outputs["logits"]}
            is_record = isinstance(context, typedtd.TensorCollection)
            return outputs | {"logits": TensorDict(logits, [len(x)]) if is_record else logits}

    options = {"collator": torch.utils.data.default_collate, "label_names": ["context"]}
    ours = outcome(Paired(), samples, **options)
    assert_same(ours, outcome(Paired(), dicts_of(samples), **options))
    assert isinstance(ours[2]["y"], np.ndarray) and ours[3]["shift"].shape == (ROWS,)


def tokenizer():
    from tokenizers import Tokenizer, models

    vocabulary = models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(vocabulary), pad_token="[PAD]"
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"remove_unused_columns": False}, {"train_sampling_strategy": "group_by_length"}],
    ids=["default", "all columns", "by length"],
)
@pytest.mark.parametrize("task", ["classes", "next token"])
def test_a_transformer_on_ragged_tokens(outcome, samples, options, task):
    def model():
        torch.manual_seed(0)
        sizes = {"vocab_size": 101, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
        config = transformers.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)
        if task == "classes":
            return transformers.GPT2ForSequenceClassification(config)
        return transformers.GPT2LMHeadModel(config)

    record = TensorDict(input_ids=samples["tokens"], batch_size=[ROWS])
    if task == "classes":
        record["labels"] = (samples["labels"] > 0.5).long()
        collator = transformers.DataCollatorWithPadding(tokenizer())
    else:
        rows = [torch.cat([row, row]) for row in samples["tokens"].unbind()]
        record["input_ids"] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    ours = outcome(model(), record, collator=collator, **options)
    assert_same(ours, outcome(model(), dicts_of(record), collator=collator, **options))
