"""Fine-tune distilgpt2 to name a capital, on ragged batches that keep their prompts.

It needs `transformers`, which downloads the model (350 MB) on first use.
"""

import argparse
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from typedtd import MetaData, NonTensor, TypedTensorDict, checked, example, stack

MODEL = "distilbert/distilgpt2"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "the United Kingdom": "London",
    "Argentina": "Buenos Aires",
    "Kenya": "Nairobi",
    "New Zealand": "Wellington",
    "Malaysia": "Kuala Lumpur",
    "the Czech Republic": "Prague",
}


class Examples(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "~tokens", Interval(ge=0, lt=50_257)]
    is_answer: Annotated[Tensor, torch.bool, "~tokens"]
    prompt: NonTensor[str]
    tokenizer: MetaData[str]


class Padded(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "tokens"]
    is_answer: Annotated[Tensor, torch.bool, "tokens"]
    mask: Annotated[Tensor, torch.bool, "tokens"]
    prompt: NonTensor[str]
    tokenizer: MetaData[str]


def encode(tokenizer: Any, country: str, capital: str) -> Examples:
    prompt = f"Q: What is the capital of {country}?\nA:"
    asked = tokenizer.encode(prompt)
    ids = torch.tensor(asked + tokenizer.encode(f" It is {capital}.{tokenizer.eos_token}"))
    is_answer = torch.arange(len(ids)) >= len(asked)
    return Examples(ids=ids, is_answer=is_answer, prompt=prompt, tokenizer=MODEL, batch_size=[])


@example("model")  # for `typedtd dryrun`, which downloads nothing
def tiny_model() -> Any:
    return AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=8, n_head=2))


@checked
def losses(model: Any, examples: Annotated[Examples, "rows"]) -> Annotated[Tensor, "rows"]:
    """Each row's mean loss over the tokens of its answer."""
    batch = examples.to_padded_tensor(mask_key="mask", into=Padded)
    logits = model(input_ids=batch.ids, attention_mask=batch.mask).logits
    each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch.ids[:, 1:], reduction="none")
    scored = batch.is_answer[:, 1:]
    return (each * scored).sum(-1) / scored.sum(-1)


def train(epochs: int) -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    examples = stack([encode(tokenizer, *pair) for pair in CAPITALS.items()]).validate()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for epoch in range(epochs + 1):
        for batch in examples.minibatches(4, shuffle=True) if epoch else ():
            optimizer.zero_grad()
            torch.autograd.backward(losses(model.train(), batch).mean())
            optimizer.step()
        with torch.no_grad():
            each = losses(model.eval(), examples)
        hardest = examples[int(each.argmax())].prompt.item()
        print(f"epoch {epoch}: loss {each.mean():.3f}, hardest {hardest!r}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    train(**vars(parser.parse_args()))
