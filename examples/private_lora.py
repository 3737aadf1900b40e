"""LoRA fine-tuning of distilgpt2 with per-sample clipping and keyed noise, as in DP-SGD, checked against a loop.

    pip install transformers
    python examples/private_lora.py

It downloads about 350 MB. The model learns the format of some made-up weather reports. This shows the mechanics only:
a privacy guarantee also needs Poisson sampling, a secret key and an accountant.
"""

import argparse
import copy
import itertools

import torch
import transformers
from tqdm import trange

import tdfunc
from tdfunc import nn, optim, random

NAME = "distilbert/distilgpt2"
RANK, BATCH, LEARNING_RATE = 4, 16, 1e-2
MAX_NORM, NOISE = 1.0, 0.1  # the noise's standard deviation is NOISE * MAX_NORM
CHECKED_STEPS = 3


class LowRankAdapter(torch.nn.Module):
    """A layer, plus the product of two thin matrices that starts at zero."""

    def __init__(self, layer, inputs, outputs):
        super().__init__()
        self.layer = layer
        self.down, self.up = torch.nn.Linear(inputs, RANK, bias=False), torch.nn.Linear(RANK, outputs, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def load_model(key):
    """The frozen model, with a trainable adapter on each layer's queries, keys and values."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
    width = model.config.n_embd
    with random.use(key):
        for block in model.transformer.h:
            block.attn.c_attn = LowRankAdapter(block.attn.c_attn, width, 3 * width)
    return model.eval()


def load_reports(tokenizer, key):
    """Rows of tokens, for training and held out. Padding is labelled -100, which the loss ignores."""
    towns, skies = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi"], ["clear", "cloudy", "foggy", "stormy"]
    texts = [f"Weather in {t}: {s}, {d} degrees." for t, s, d in itertools.product(towns, skies, range(5, 35, 3))]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    ids, padding = tokens["input_ids"], tokens["attention_mask"] == 0
    rows = tdfunc.freeze({"ids": ids[:, :-1], "labels": ids.masked_fill(padding, -100)[:, 1:]}, [len(texts)])
    return random.permutation(key, rows).split([len(rows) - 32, 32])


def next_token_loss(output, row):
    return torch.nn.functional.cross_entropy(output.logits[0], row["labels"])


def make_step(model, opt):
    """The loss for one row, and a private step for a batch."""

    def loss(params, row):
        return next_token_loss(nn.call(model, params, row["ids"][None], use_cache=False), row)

    def step(params, state, batch, key):
        grads = tdfunc.vmap(tdfunc.grad(loss), in_dims=(None, 0))(params, batch)  # a tree with a row for each sample
        total = optim.clip_by_global_norm(grads, MAX_NORM).sum(0)
        return opt.step(params, (total + random.normal_like(key, total) * NOISE * MAX_NORM) / BATCH, state)

    return loss, step


def train_in_a_loop(model, batches, noises):
    """The same steps with `backward` and `torch.optim`, one sample at a time. Returns the adapters' weights."""
    model = copy.deepcopy(model)
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
    opt = torch.optim.Adam(weights.values(), LEARNING_RATE)
    for batch, noise in zip(batches, noises, strict=True):
        totals = {name: noise[name] * NOISE * MAX_NORM for name in weights}
        for row in batch:
            opt.zero_grad()
            next_token_loss(model(row["ids"][None], use_cache=False), row).backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
            totals = {name: totals[name] + x.grad for name, x in weights.items()}
        for name, x in weights.items():
            x.grad = totals[name] / BATCH
        opt.step()
    return tdfunc.freeze(weights).detach().unflatten_keys()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30, help=f"training steps, at least {CHECKED_STEPS}")
    steps = parser.parse_args().steps
    if steps < CHECKED_STEPS:
        parser.error(f"--steps must be at least {CHECKED_STEPS}, since that many are checked")

    model_key, data_key, batch_key, noise_key = random.split(random.key(0), 4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    model, (train, held_out) = load_model(model_key), load_reports(tokenizer, data_key)
    batches, keys = train[random.randint(batch_key, (steps, BATCH), 0, len(train))], random.split(noise_key, steps)

    opt = optim.adam(LEARNING_RATE)
    loss, step = make_step(model, opt)
    initial = params = nn.parameters(model, trainable=True)
    state = opt.init(params)
    for i in trange(steps, desc="fine-tuning"):
        params, state = step(params, state, batches[i], keys[i])
        if i + 1 == CHECKED_STEPS:
            checked = params

    prompt = tokenizer("Weather in Paris", return_tensors="pt")
    for when, adapters in [("before", initial), ("after", params)]:
        mean = tdfunc.vmap(loss, in_dims=(None, 0))(adapters, held_out).mean()
        ids = nn.call(model.generate, adapters, **prompt, max_new_tokens=6, pad_token_id=tokenizer.pad_token_id)
        print(f"{when:>6}: held-out loss {mean:.2f}, {tokenizer.decode(ids[0])!r}")

    noises = [random.normal_like(key, initial).flatten_keys() for key in keys[:CHECKED_STEPS]]
    looped = train_in_a_loop(model, batches[:CHECKED_STEPS], noises)
    error = optim.global_norm(checked - looped) / optim.global_norm(looped - initial)
    print(f"difference from a loop after {CHECKED_STEPS} steps, relative to the distance moved: {error:.1e}")
    if not error < 1e-3:
        raise SystemExit("tdfunc and the loop disagree")


if __name__ == "__main__":
    main()
