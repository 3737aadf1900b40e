"""Streams a text file through a tokenizer into a store, and reads it back as padded batches in worker processes.

    pip install "tokenizers<1"
    python examples/tokenize_corpus.py corpus.txt corpus-store

Each line that is not blank is a document. Kill the script at any moment and run it again: it goes on from its last
commit. By default it downloads GPT-2's tokenizer, about 1 MB.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.utils.data import DataLoader

import tdfunc


def documents(path):
    """The number and text of each line that is not blank."""
    with open(path, encoding="utf-8-sig") as lines:
        yield from ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def tokenize(corpus, store, tokenizer_name, rows_per_commit):
    is_file = Path(tokenizer_name).is_file()
    tokenizer = Tokenizer.from_file(tokenizer_name) if is_file else Tokenizer.from_pretrained(tokenizer_name)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with tdfunc.writer(store, exists="open") as out:
        remaining = documents(corpus)
        if len(out):
            last = tdfunc.load(store)[-1]
            _, text = next(itertools.islice(remaining, len(out) - 1, None), (None, None))
            if (last["text"], last["tokenizer"]) != (text, tokenizer_name):
                raise SystemExit(f"{store} was made from another corpus or tokenizer. Choose another folder.")
            print(f"going on after {len(out):,} documents")
        while chunk := list(itertools.islice(remaining, rows_per_commit)):
            numbers, texts = map(list, zip(*chunk, strict=True))
            ids = tdfunc.ragged([encoded.ids for encoded in tokenizer.encode_batch(texts)], dtype=torch.int32)
            out.append({"ids": ids, "text": texts, "line": numbers, "tokenizer": tokenizer_name})
            out.commit()


def padded(batch):
    """A `collate_fn`. It runs in a worker, which maps the store rather than receive a copy of it."""
    return batch.to_padded_tensor(0, mask_key="real")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a text file in UTF-8")
    parser.add_argument("store", help="the folder to write")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="a name on the hub, or a tokenizer.json")
    parser.add_argument("--rows-per-commit", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    if not args.corpus.is_file() or args.rows_per_commit < 1:
        parser.error("the corpus must be a file, and --rows-per-commit at least 1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive the workers' fork

    tokenize(args.corpus, args.store, args.tokenizer, args.rows_per_commit)
    tdfunc.verify_store(args.store)
    if not len(data := tdfunc.load(args.store)):
        raise SystemExit(f"{args.corpus} has no text.")
    print(f"{len(data):,} documents, {data['ids'].lengths().sum():,} tokens")

    loader = DataLoader(data.select("ids", "line"), 64, shuffle=True, num_workers=args.workers, collate_fn=padded)
    tokens = sum(int(batch["real", "ids"].sum()) for batch in loader)
    print(f"{len(loader):,} padded batches held {tokens:,} tokens")


if __name__ == "__main__":
    main()
