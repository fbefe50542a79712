"""Language-model functions that a dry run must accept."""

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
    def loss(self, tokens: Tokens) -> Scalar:
        logits = self(tokens.ids[:, :-1])
        targets = tokens.ids[:, 1:].masked_fill(~tokens.mask[:, 1:], -100)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @checked
    def generate(
        self, tokens: Annotated[Tokens, "batch"], steps: int = 4
    ) -> Annotated[Tensor, torch.int64, "batch _"]:
        ids = tokens.ids
        for _ in range(steps):
            probs = self(ids[:, -self.context :])[:, -1].softmax(-1)
            ids = torch.cat([ids, torch.multinomial(probs, 1)], 1)
            if (ids[:, -1] == 2).all():
                break
        return ids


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
    def forward(
        self, hidden: Annotated[Tensor, torch.float32, "batch length 32"]
    ) -> Annotated[Tensor, torch.float32, "batch length 32"]:
        q, k, v = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def sequence_logp(model: Decoder, tokens: Tokens) -> Tensor:
    logps = model(tokens.ids)[:, :-1].log_softmax(-1)
    return (logps.gather(-1, tokens.ids[:, 1:, None]).squeeze(-1) * tokens.mask[:, 1:]).sum(-1)


@checked
def preference_loss(pair: Preference, model: Decoder, reference: Decoder, beta: float) -> Scalar:
    gain = sequence_logp(model, pair.chosen) - sequence_logp(model, pair.rejected)
    with torch.no_grad():
        base = sequence_logp(reference, pair.chosen) - sequence_logp(reference, pair.rejected)
    return -functional.logsigmoid(beta * (gain - base) - pair.margin).mean()


@checked
def accumulate(model: Decoder, tokens: Tokens) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    total = 0.0
    for part in tokens.chunk(2):
        loss = model.loss(part) / 2
        loss.backward()
        total += loss.item()
    optimizer.step()
    return total


@checked
def mean_pool(
    tokens: Annotated[Tokens, "batch"], hidden: Hidden
) -> Annotated[Tensor, torch.float32, "batch width"]:
    mask = tokens.mask.unsqueeze(-1)
    return (hidden * mask).sum(1) / mask.sum(1).clamp(min=1)


@checked
def last_hidden(
    tokens: Annotated[Tokens, "batch"], hidden: Hidden
) -> Annotated[Tensor, torch.float32, "batch width"]:
    return hidden[torch.arange(len(tokens)), tokens.mask.sum(1) - 1]


@checked
def sample_top_k(
    logits: Logits, temperature: float = 0.8
) -> Annotated[Tensor, torch.int64, "batch"]:
    values, indices = logits[:, -1].topk(32)
    choice = torch.multinomial((values / temperature).softmax(-1), 1)
    return indices.gather(-1, choice).squeeze(-1)


@checked
def nucleus_filter(
    logits: Annotated[Tensor, torch.float32, "batch vocab"], mass: float
) -> Annotated[Tensor, torch.float32, "batch vocab"]:
    ordered, order = logits.sort(-1, descending=True)
    probs = ordered.softmax(-1)
    drop = probs.cumsum(-1) - probs > mass
    return logits.masked_fill(drop.scatter(1, order, drop), -math.inf)


@checked
def rotate(x: Heads) -> Heads:
    length, depth = x.shape[-2:]
    angles = torch.outer(torch.arange(length), 10000 ** (-torch.arange(0, depth, 2) / depth))
    even, odd = x[..., 0::2], x[..., 1::2]
    turned = [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()]
    return torch.stack(turned, -1).flatten(-2)


@checked
def add_sinusoids(hidden: Hidden) -> Hidden:
    _, length, width = hidden.shape
    rates = torch.exp(torch.arange(0, width, 2) * -math.log(10000) / width)
    angles = torch.arange(length)[:, None] * rates[None]
    table = torch.zeros(length, width)
    table[:, 0::2] = angles.sin()
    table[:, 1::2] = angles.cos()
    return hidden + table


@checked
def split_heads(hidden: Hidden, heads: int = 8) -> Annotated[Tensor, "batch _ length _"]:
    batch, length, width = hidden.shape
    return hidden.view(batch, length, heads, width // heads).transpose(1, 2)


@checked
def distance_bias(q: Heads) -> Annotated[Tensor, torch.float32, "heads length length"]:
    _, heads, length, _ = q.shape
    position = torch.arange(length)
    distance = (position[:, None] - position[None]).abs()
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    return -slopes[:, None, None] * distance[None]


@checked
def attention_mask(
    tokens: Annotated[Tokens, "batch"],
) -> Annotated[Tensor, torch.bool, "batch 1 length length"]:
    length = tokens.ids.shape[1]
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    return causal & tokens.mask[:, None, None, :]


@checked
def length_mask(
    lengths: Annotated[Tensor, torch.int64, "batch"],
) -> Annotated[Tensor, torch.bool, "batch _"]:
    return torch.arange(int(lengths.max()))[None] < lengths[:, None]


@checked
def pad_text(text: Annotated[Text, "batch"]) -> Annotated[Tokens, "batch"]:
    padded = text.to_padded_tensor(mask_key="mask", padding=text.pad_id)
    return Tokens(ids=padded["ids"], mask=padded["mask"], batch_size=text.batch_size)


@checked
def bag_of_words(
    text: Annotated[Text, "batch"], model: Decoder
) -> Annotated[Tensor, torch.float32, "batch 16"]:
    return functional.embedding_bag(text.ids.values(), model.embed.weight, text.ids.offsets()[:-1])


@checked
def tokens_by_source(text: Text) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, length in zip(text.source.tolist(), text.ids.offsets().diff().tolist(), strict=True):
        counts[name] = counts.get(name, 0) + length
    return counts


@checked
def corrupt(tokens: Annotated[Tokens, "batch"], rate: float = 0.15) -> Annotated[Tokens, "batch"]:
    hidden = (torch.rand(tokens.ids.shape) < rate) & tokens.mask
    result = tokens.clone()
    result.labels = torch.where(hidden, tokens.ids, -100)
    result.ids = tokens.ids.masked_fill(hidden, 3)
    return result


@checked
def perplexity(tokens: Annotated[Tokens, "batch"], logits: Logits) -> float:
    labels = tokens.ids if tokens.labels is None else tokens.labels
    keep = tokens.mask & (labels != -100)
    if keep.sum().item() == 0:
        return math.nan
    return math.exp(functional.cross_entropy(logits[keep], labels[keep]).item())


@checked
def distill(tokens: Annotated[Tokens, "batch"], student: Logits, teacher: Logits) -> Scalar:
    divergence = functional.kl_div(
        student.log_softmax(-1), teacher.softmax(-1), reduction="none"
    ).sum(-1)
    return (divergence * tokens.mask).sum() / tokens.mask.sum()


@checked
def group_advantages(rewards: PerRow) -> PerRow:
    groups = rewards.view(-1, 4)
    return (
        (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    ).flatten()


@checked
def share_key_heads(
    q: Heads, k: Annotated[Tensor, torch.float32, "batch 2 length depth"]
) -> Annotated[Tensor, torch.float32, "batch heads length length"]:
    k = k.repeat_interleave(q.shape[1] // 2, dim=1)
    return q @ k.mT / math.sqrt(q.shape[-1])


@checked
def encode_packed(
    hidden: Hidden, lengths: Annotated[Tensor, torch.int64, "batch", Ge(1)]
) -> Annotated[Tensor, torch.float32, "batch 8"]:
    rnn = nn.GRU(hidden.shape[-1], 8, batch_first=True)
    packed = nn.utils.rnn.pack_padded_sequence(
        hidden, lengths, batch_first=True, enforce_sorted=False
    )
    return rnn(packed)[1][-1]
