"""Checks `tdfunc.nn` on two real models, each against separate modules in a loop.

    pip install transformers
    python examples/huggingface_checks.py [--dtype float32]

It downloads about 450 MB, and needs several GB of memory in double precision. Each error is the largest difference in
any tensor, over the largest magnitude among them.
"""

import argparse
import copy

import torch
import transformers

import tdfunc


def error(got, want):
    """The relative error between two dicts of tensors."""
    assert got.keys() == want.keys()
    worst = max((got[key] - want[key]).abs().max().item() for key in want)
    return worst / max(x.abs().max().item() for x in want.values())


def per_sample_gradients(dtype):
    """The gradients of each row of a padded batch, against those of each text alone, without padding.

    distilgpt2 ties its output layer to its embedding, so that gradient has two sources.
    """
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side="left")
    texts = ["A tree is a nested mapping from keys to leaves.", "Members draw alone."]
    batch = tdfunc.freeze(dict(tokenizer(texts, padding=True, return_tensors="pt")), [len(texts)])

    def loss(params, row):
        ids, mask = row["input_ids"], row["attention_mask"]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(0) - 1).clamp(min=0)}
        output = tdfunc.nn.call(model, params, **{key: x[None] for key, x in inputs.items()}, use_cache=False)
        return torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[1:].where(mask[:-1] == 1, -100))

    grads = tdfunc.vmap(tdfunc.grad(loss), in_dims=(None, 0))(tdfunc.nn.parameters(model, copy=False), batch)
    errors = []
    for got, text in zip(grads, texts, strict=True):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).backward()
        errors.append(error(got.flatten_keys().to_dict(), {key: x.grad for key, x in model.named_parameters()}))
    return {"distilgpt2 per-sample gradients": max(errors)}


def batch_norm_ensemble(dtype):
    """In training mode, each member of a ResNet ensemble updates its own running statistics."""
    first = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(dtype).train()
    members = [first, copy.deepcopy(first)]
    for x in members[1].parameters():
        x.data *= 1 + 0.01 * torch.randn_like(x)
    ensemble, images = tdfunc.nn.Ensemble(members), torch.randn(4, 3, 64, 64, dtype=dtype)
    got, want = ensemble(images).logits, torch.stack([member(images).logits for member in members])
    for logits in (got, want):
        logits.log_softmax(-1)[..., 0].sum().backward()

    def compare(read):
        rows = [read(member) for member in members]
        return error(read(ensemble.stacked), {key: torch.stack([row[key] for row in rows]) for key in rows[0]})

    return {
        "resnet-50 logits": error({"logits": got}, {"logits": want}),
        "resnet-50 gradients": compare(lambda model: {key: x.grad for key, x in model.named_parameters()}),
        "resnet-50 running statistics": compare(
            lambda model: {k: x for k, x in model.named_buffers() if "running" in k}
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    dtype = getattr(torch, parser.parse_args().dtype)
    torch.manual_seed(0)
    errors = per_sample_gradients(dtype) | batch_norm_ensemble(dtype)
    for label, value in errors.items():
        print(f"{label:35}{value:.1e}")
    if dtype == torch.float64 and max(errors.values()) > 1e-6:
        raise SystemExit("tdfunc and the loop disagree")
