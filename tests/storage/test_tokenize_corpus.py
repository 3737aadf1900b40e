"""The example, with a tokenizer that needs no download."""

import pathlib
import runpy
import sys

import pytest
from store_tools import killed_at

import tdfunc

tokenizers = pytest.importorskip("tokenizers")
EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "tokenize_corpus.py"


def test_a_killed_run_resumes_and_refuses_another_corpus(tmp_path, monkeypatch, capsys):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(5)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rows = [[i % 5] * (1 + i % 3) for i in range(100)]
    (tmp_path / "corpus").write_text("".join(" ".join(map(str, row)) + "\r\n\r\n" for row in rows), "utf-8-sig")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(
        sys, "argv", "x corpus store --tokenizer tokenizer.json --rows-per-commit 10 --workers 0".split()
    )
    main = runpy.run_path(str(EXAMPLE))["main"]

    assert killed_at(200, main) and 0 < len(tdfunc.load("store")) < 100
    main()
    assert [ids.tolist() for ids in tdfunc.load("store")["ids"]] == rows
    printed = capsys.readouterr().out
    assert "going on after" in printed and "batches held 199 tokens" in printed
    (tmp_path / "corpus").write_text("1 2 3")
    with pytest.raises(SystemExit, match="another corpus"):
        main()
