"""A schema for weights that somebody else published: sentence-transformers/all-MiniLM-L6-v2.

hf download sentence-transformers/all-MiniLM-L6-v2 model.safetensors --local-dir minilm
typedtd validate docs/examples/minilm.py:MiniLM minilm/model.safetensors
"""

from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from typedtd import Finite, TypedTensorDict, field

Weights = Annotated[Tensor, torch.float32, Finite]


class Linear(TypedTensorDict):
    weight: Annotated[Weights, "outputs inputs"]
    bias: Annotated[Weights, "outputs"]


class Norm(TypedTensorDict):
    weight: Annotated[Weights, "384"]
    bias: Annotated[Weights, "384"]


class Table(TypedTensorDict):
    weight: Annotated[Weights, "entries 384"]


class Embeddings(TypedTensorDict):
    position_ids: Annotated[Tensor, torch.int64, "1 512", Interval(ge=0, lt=512)]
    word_embeddings: Table
    position_embeddings: Table
    token_type_embeddings: Table
    layer_norm: Norm = field(key="LayerNorm")


class Dense(TypedTensorDict):
    dense: Linear


class Output(Dense):
    layer_norm: Norm = field(key="LayerNorm")


class Projections(TypedTensorDict):
    query: Linear
    key: Linear
    value: Linear


class Attention(TypedTensorDict):
    projections: Projections = field(key="self")
    output: Output


class Layer(TypedTensorDict):
    attention: Attention
    intermediate: Dense
    output: Output


class Layers(TypedTensorDict):
    first: Layer = field(key="0")
    second: Layer = field(key="1")
    third: Layer = field(key="2")
    fourth: Layer = field(key="3")
    fifth: Layer = field(key="4")
    sixth: Layer = field(key="5")


class Encoder(TypedTensorDict):
    layer: Layers


class MiniLM(TypedTensorDict):
    embeddings: Embeddings
    encoder: Encoder
    pooler: Dense
