"""20,000 tokenized documents of unequal length, beside Hugging Face datasets. A ratio above 1 favours tdfunc."""

import shutil
import statistics
import timeit

import datasets
import numpy as np
import pyarrow.compute
import torch

import tdfunc

ROWS = 20_000


def test_documents_beside_datasets(benchmark, tmp_path):
    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    ids = [rng.integers(50_000, size=n, dtype=np.int32) for n in rng.integers(1, 400, ROWS)]
    titles, order = [f"document {i}" for i in range(ROWS)], rng.permutation(ROWS)
    build = (
        lambda: tdfunc.freeze({"ids": tdfunc.ragged(ids), "title": titles}, [ROWS]),
        lambda: datasets.Dataset.from_dict({"ids": ids, "title": titles}),
    )
    tdfunc.save(build[0](), tmp_path / "ours")
    build[1]().save_to_disk(tmp_path / "theirs")
    load = (lambda: tdfunc.load(tmp_path / "ours"), lambda: datasets.load_from_disk(tmp_path / "theirs"))
    ours, theirs, out = load[0](), load[1](), tmp_path / "out"
    as_torch, index = theirs.with_format("torch"), torch.from_numpy(order)
    cases = {
        "build from rows": build,
        "open": load,
        "row lengths": (
            lambda: ours["ids"].lengths(),
            lambda: pyarrow.compute.list_value_length(theirs.data["ids"]).to_numpy(),
        ),
        "a padded batch of 64": (
            lambda: ours[index[:64]].to_padded_tensor(0)["ids"],
            lambda: torch.nn.utils.rnn.pad_sequence(as_torch[order[:64]]["ids"], batch_first=True),
        ),
        "shuffle to disk": (
            lambda: (tdfunc.save(ours, out, rows=index), shutil.rmtree(out)),
            lambda: (theirs.select(order).save_to_disk(out), shutil.rmtree(out)),
        ),
    }
    for name in ("row lengths", "a padded batch of 64"):
        np.testing.assert_array_equal(*[side() for side in cases[name]])

    def ratio(sides):
        calls = max(1, int(0.004 / timeit.timeit(sides[0], number=1)))
        pairs = [[timeit.timeit(side, number=calls) for side in sides] for _ in range(15)]
        return round(statistics.median(theirs / ours for ours, theirs in pairs), 2)

    benchmark.extra_info.update(benchmark.pedantic(lambda: {name: ratio(s) for name, s in cases.items()}, rounds=1))
    print(benchmark.extra_info)
