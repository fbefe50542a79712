"""Language-model functions with one mistake each, on the marked line."""

import math
from typing import Annotated

import torch
from annotated_types import Ge, Interval
from torch import Tensor, nn
from torch.nn import functional

from typedtd import MetaData, NonTensor, TypedTensorDict, checked, example

Scalar = Annotated[Tensor, torch.float32, ""]
PerRow = Annotated[Tensor, torch.float32, "batch"]
Logits = Annotated[Tensor, torch.float32, "batch length vocab"]
Hidden = Annotated[Tensor, torch.float32, "batch length width"]
Heads = Annotated[Tensor, torch.float32, "batch heads length depth"]


class Tokens(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "length", Ge(0)]
    mask: Annotated[Tensor, torch.bool, "length"]
    labels: Annotated[Tensor, torch.int64, "length"] | None = None


class Text(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "~length", Interval(ge=0, lt=100)]
    source: NonTensor[str]
    pad_id: MetaData[int] = 0


class Preference(TypedTensorDict):
    chosen: Tokens
    rejected: Tokens
    margin: Scalar


class Scored(TypedTensorDict):
    logps: Annotated[Tensor, torch.float32, "length"]
    count: Annotated[Tensor, torch.int64, ""]


class Decoder(nn.Module):
    def __init__(self, vocab: int, width: int, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(context, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, vocab)
        self.context = context

    def forward(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        hidden = self.embed(ids) + self.positions(torch.arange(length))
        causal = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.block(hidden, src_mask=causal))

    @checked
    def next_token_loss(self, tokens: Tokens) -> Scalar:
        logits = self(tokens.ids)
        targets = tokens.ids[:, 1:]
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())  # mistake

    @checked
    def extend(self, tokens: Annotated[Tokens, "batch"]) -> Annotated[Tensor, "batch _"]:
        best = self(tokens.ids)[:, -1].argmax(-1)
        return torch.cat([tokens.ids, best], 1)  # mistake

    @checked
    def embed_inputs(self, tokens: Tokens) -> Tensor:
        positions = self.positions(torch.arange(len(tokens)))
        return self.embed(tokens.ids) + positions  # mistake


@example
def tiny_decoder() -> Decoder:
    return Decoder(vocab=100, width=16, context=64)


class Attention(nn.Module):
    def __init__(self, width: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    @checked
    def attend(self, hidden: Annotated[Tensor, torch.float32, "batch length 32"]) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT).softmax(-1) @ v
        merged = mixed.transpose(1, 2).view(hidden.shape)  # mistake
        return self.out(merged)


@checked
def token_loss(tokens: Annotated[Tokens, "batch"], logits: Logits) -> Scalar:
    return functional.cross_entropy(logits, tokens.ids)  # mistake


@checked
def masked_loss(tokens: Annotated[Tokens, "batch"], logits: Logits) -> Scalar:
    losses = functional.cross_entropy(logits[:, :-1].mT, tokens.ids[:, 1:], reduction="none")
    total = (losses * tokens.mask).sum()  # mistake
    return total / tokens.mask.sum()


@checked
def shifted_loss(tokens: Annotated[Tokens, "batch"], logits: Logits) -> Scalar:
    shifted = logits[:, :-1].view(-1, logits.shape[-1])  # mistake
    return functional.cross_entropy(shifted, tokens.ids[:, 1:].reshape(-1))


@checked
def average_hidden(
    tokens: Annotated[Tokens, "batch"], hidden: Hidden
) -> Annotated[Tensor, torch.float32, "batch width"]:
    total = (hidden * tokens.mask[..., None]).sum(1)
    return total / tokens.mask.sum(1)  # mistake


@checked
def zero_padding(tokens: Annotated[Tokens, "batch"], model: Decoder) -> Tensor:
    ids = tokens.ids * tokens.mask.float()
    return model.embed(ids)  # mistake


@checked
def attention_scores(q: Heads, k: Heads) -> Annotated[Tensor, "batch heads length length"]:
    scores = q @ k.transpose(1, 2)  # mistake
    return scores / math.sqrt(q.shape[-1])


@checked
def mask_scores(tokens: Annotated[Tokens, "batch"], q: Heads, k: Heads) -> Tensor:
    scores = q @ k.mT
    scores = scores.masked_fill(~tokens.mask[:, None, :], -1e9)  # mistake
    return scores.softmax(-1)


@checked
def causal_weights(hidden: Hidden) -> Annotated[Tensor, "batch length length"]:
    length = hidden.shape[1]
    future = torch.ones(length, length).triu(1)
    scores = (hidden @ hidden.mT).masked_fill(future, -math.inf)  # mistake
    return scores.softmax(-1)


@checked
def score_tokens(tokens: Annotated[Tokens, "batch"], logits: Logits) -> Scored:
    logps = logits.log_softmax(-1).gather(-1, tokens.ids[..., None]).squeeze(-1)
    count = tokens.mask.float().sum(1)
    return Scored(logps=logps, count=count, batch_size=tokens.batch_size)  # mistake


@checked
def reward_model_loss(pair: Preference, model: Decoder) -> Scalar:
    chosen = model(pair.chosen.ids)[:, -1, :1]
    rejected = model(pair.rejected.ids)[:, -1, :1]
    gap = chosen - rejected - pair.margin  # mistake
    return -functional.logsigmoid(gap).mean()


@checked
def policy_gradient(
    logps: Annotated[Tensor, torch.float32, "batch length"], advantage: PerRow
) -> Scalar:
    weighted = logps * advantage  # mistake
    return -weighted.mean()


@checked
def pad_and_count(text: Annotated[Text, "batch"]) -> Annotated[Tensor, torch.int64, "batch"]:
    padded = text.to_padded_tensor(mask_key="mask")
    return padded["attention_mask"].sum(1)  # mistake


@checked
def logits_of_text(text: Text, model: Decoder) -> Tensor:
    return model(text.ids)  # mistake


@checked
def prepend_start(tokens: Tokens) -> Tokens:
    start = torch.ones(len(tokens), 1, dtype=torch.int64)
    ids = torch.cat([start, tokens.ids], 1)
    return Tokens(ids=ids, mask=tokens.mask, batch_size=tokens.batch_size)  # mistake


@checked
def rms_norm(hidden: Hidden, gain: Annotated[Tensor, torch.float32, "width"]) -> Hidden:
    scale = hidden.square().mean(-1).add(1e-6).rsqrt()
    return hidden * scale * gain  # mistake


@checked
def tied_logits(hidden: Hidden, table: Annotated[Tensor, torch.float32, "vocab width"]) -> Logits:
    return hidden @ table  # mistake


@checked
def position_ids(
    tokens: Annotated[Tokens, "batch"],
) -> Annotated[Tensor, torch.int64, "batch length"]:
    steps = torch.ones(tokens.ids.shape) * tokens.mask
    return (steps.cumsum(1) - 1).clamp(min=0)  # mistake


@checked
def append_to_cache(
    cache: Heads, new: Annotated[Tensor, torch.float32, "batch heads 1 depth"]
) -> Annotated[Tensor, torch.float32, "batch heads _ depth"]:
    return torch.cat([cache, new], 1)  # mistake


@checked
def half_precision_logits(tokens: Tokens, model: Decoder) -> Tensor:
    hidden = model.embed(tokens.ids).bfloat16()
    logits = model.head(hidden)  # mistake
    return logits.float()


@checked
def loss_and_entropy(tokens: Annotated[Tokens, "batch"], logits: Logits) -> tuple[Scalar, PerRow]:
    logps = logits.log_softmax(-1)
    loss = functional.nll_loss(logps.mT, tokens.ids)
    entropy = -(logps.exp() * logps).sum(-1).mean(0)
    return loss, entropy  # mistake
