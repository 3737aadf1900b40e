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
    """distilgpt2 ties its output layer to its embedding, so that gradient has two sources."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").to(dtype).eval()
    texts = ["A tree is a nested mapping from keys to leaves.", "Every member of the ensemble draws its own mask."]
    tokens = torch.tensor([ids[:8] for ids in transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]])

    def loss(run, ids):
        return torch.nn.functional.cross_entropy(run(ids[None], use_cache=False).logits[0, :-1], ids[1:])

    def pure_loss(params, ids):
        return loss(lambda *args, **kwargs: tdfunc.nn.call(model, params, *args, **kwargs), ids)

    grads = tdfunc.vmap(tdfunc.grad(pure_loss), in_dims=(None, 0))(tdfunc.nn.parameters(model), tokens)
    errors = []
    for got, ids in zip(grads, tokens, strict=True):
        model.zero_grad()
        loss(model, ids).backward()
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
