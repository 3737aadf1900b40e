"""What a notebook shows of a tree."""

import html.parser
import itertools
import subprocess
import sys

import optree
import pytest
import torch
import treescope
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import tdfunc
from tdfunc.keys import as_path
from tdfunc.testing import trees
from tdfunc.tree import display as display
from tdfunc.tree import display as printing

OUR_TAGS = {"pre", "div", "details", "summary", "span", "b"}


class Page(html.parser.HTMLParser):
    """A tree's HTML as a browser would take it apart."""

    def __init__(self, tree):
        super().__init__()
        self.tags, self.attributes, self.lines, self.stack, self.hidden = set(), set(), [], [], []
        self.feed(tree._repr_html_())
        self.close()
        assert not self.stack
        self.heading, *self.rows = self.lines

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()
        if tag in ("div", "summary"):
            self.lines.append("")
            self.hidden.append(any(folded for _, folded in self.stack[: -1 if tag == "summary" else None]))
        self.stack.append((tag, tag == "details" and "open" not in dict(attributes)))

    def handle_endtag(self, tag):
        assert self.stack.pop()[0] == tag

    def handle_data(self, text):
        self.lines[-1] += text

    def cells(self, key):
        """The row of `key` without its values, cut where the titles of the columns start."""
        cuts = [self.heading.index(title) for title in ("batch", "features", "dtype", "device")]
        cuts += [cuts[-1] + len("device"), self.heading.index("notes"), self.heading.index("values")]
        return [self.row(key)[a:b].strip() for a, b in itertools.pairwise(cuts)]

    def values(self, key):
        return self.row(key)[self.heading.index("values") :]

    def row(self, key):
        (row,) = [row for row in self.rows if row.split()[0] == key]
        return row


class Shown(tdfunc.TensorClass):
    obs: torch.Tensor
    env: str = "maze"


def sample():
    agents = tdfunc.freeze({"pos": torch.zeros(4, 5, 2, dtype=torch.float64)}, [4, 5])
    source = {"obs": {"pixels": torch.zeros(4, 16, 16, dtype=torch.uint8)}, "agents": agents, "odd key": torch.zeros(4)}
    return tdfunc.freeze(source, [4], names=["env"])


KINDS = {
    "frozen": sample,
    "mutable": lambda: sample().thaw(),
    "packed": lambda: tdfunc.pack(sample()),
    "tensorclass": lambda: Shown(torch.zeros(4, 2), batch_size=[4]),
    "params": lambda: tdfunc.nn.TensorDictParams(sample()),
    "mapped": lambda: sample().thaw().memmap(),
    "ragged": lambda: tdfunc.lazy_stack([tdfunc.freeze({"obs": torch.zeros(n), f"k{n}": "a"}) for n in (1, 2)]),
    "placeholders": lambda: optree.tree_map(lambda x: x.shape, sample()),
    "arrays": lambda: optree.tree_map(lambda x: x.numpy(), sample()),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def test_columns():
    tree = sample().update({"w": torch.zeros(4, 3, device="meta", requires_grad=True), "env": "maze"})
    page = Page(tree)
    assert page.cells("pixels") == ["[4]", "[16, 16]", "uint8", "cpu", "1.02 kB", ""]
    assert page.cells("agents") == ["[env=4, 5]", "", "", "", "320 B", "1 leaf"]
    assert page.cells("pos") == ["[4, 5]", "[2]", "float64", "cpu", "320 B", ""]
    assert page.cells("w") == ["[4]", "[3]", "float32", "meta", "48 B", "requires grad"]
    assert page.cells("env") == ["", "", "constant", "", "", ""] and page.values("env") == "'maze'"
    assert page.cells("FrozenTensorDict") == ["[env=4]", "", "", "", "1.41 kB", "5 leaves"]
    assert not any(page.hidden)


def test_leaves_that_cannot_be_measured_make_the_total_a_bound():
    rows = [torch.zeros(n, 3) for n in (1, 2)]
    tree = tdfunc.lazy_stack([tdfunc.freeze({"ragged": row}) for row in rows])
    page = Page(tree.update({"jagged": torch.nested.nested_tensor(rows, layout=torch.jagged), "word": ["a", "b"]}))
    assert page.cells("ragged") == ["[2]", "[*, 3]", "float32", "cpu", "", ""]
    assert page.cells("jagged") == ["[2]", "[*, 3]", "float32", "cpu", "36 B", ""]
    assert page.cells("word") == ["[2]", "[]", "column", "", "", ""]
    assert page.cells("FrozenTensorDict")[4] == "≥ 36 B"


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (999, "999 B"), (1000, "1 kB"), (999_999, "1 MB")])
def test_sizes_round_into_the_next_unit(count, text):
    assert Page(tdfunc.freeze({"x": torch.empty(count, dtype=torch.uint8, device="meta")})).cells("x")[4] == text


@given(tree=trees(kinds=("tensor", "constant", "column", "ragged"), names=True))
def test_every_entry_has_a_row_in_order(tree):
    paths = [as_path(key) for key in tree.keys(include_nested=True)]
    for row, path in zip(Page(tree).rows[1:], paths, strict=True):
        assert row.startswith("  " * len(path) + path[-1] + " ")


@every_kind
def test_ipython_shows_the_table_and_our_text(make):
    tree = make()
    shown, _ = DisplayFormatter().format(tree)
    assert shown == {"text/plain": repr(tree), "text/html": tree._repr_html_()}
    page = Page(tree)
    assert page.rows[0].startswith(type(tree).__name__) and page.cells("obs")


@every_kind
def test_pretty_printers_do_not_take_a_tree_for_a_dataclass(make):
    tree = make()
    pretty = DisplayFormatter().formatters["text/plain"]
    assert pretty([tree]) == "[" + repr(tree).replace("\n", "\n ") + "]"


def test_notes_name_the_form_of_a_tree():
    assert Page(KINDS["packed"]()).cells("FrozenTensorDict")[-1] == "3 leaves, packed"
    assert Page(KINDS["mapped"]()).cells("pixels")[-1] == "mapped"
    assert Page(KINDS["placeholders"]()).values("pixels") == "torch.Size([4, 16, 16])"
    assert Page(tdfunc.freeze({"step": KINDS["tensorclass"]()})).cells("step")[-1] == "Shown, 2 leaves"


def test_a_store_is_shown_from_a_sample(tmp_path):
    tdfunc.allocate(tmp_path, like={"x": torch.zeros(1000, 125)}, batch_size=[10**6], sparse=True)
    store = tdfunc.load(tmp_path).set("name", tdfunc.column(["a"] * 10**6))
    with torch.profiler.profile(profile_memory=True) as profile:
        page, text = Page(store), repr(store)
    assert max(event.cpu_memory_usage for event in profile.events()) < 10**6
    assert page.values("x") == "all 0 (in a sample of 4,096)"
    assert page.cells("x")[-2:] == ["500 GB", "mapped"] and "float32[1000000, 1000, 125]" in text


def test_small_leaves_show_their_values():
    tree = tdfunc.freeze(
        {"lr": [0.125, 1.0], "n": [[1, 2], [3, 4]], "word": ["a", "<b>"], "big": torch.ones(2, 5)}, [2]
    )
    for key, text in [("lr", "[0.125, 1.]"), ("n", "[[1, 2], [3, 4]]"), ("word", "['a', '<b>']")]:
        assert f"] = {text}," in repr(tree) and Page(tree).values(key) == text
    assert "big: float32[2, 5]," in repr(tree)


def test_larger_leaves_show_statistics_and_flag_nan():
    x = torch.randn(40, 50)
    broken = torch.cat([x.flatten(), torch.tensor([torch.nan, torch.nan, -torch.inf])])
    page = Page(tdfunc.freeze({"x": x, "net": {"w": broken}, "mask": torch.arange(40) < 10, "n": torch.arange(10**4)}))
    values = x.double().numpy()
    want = f"{values.min():.3g} to {values.max():.3g}, mean {values.mean():.3g}, std {values.std():.3g}"
    assert (page.values("x"), page.values("w"), page.values("net")) == (want, f"2 NaN, 1 inf  {want}", "NaN or inf")
    assert page.values("mask") == "25.0% true" and page.values("n").startswith("0 to 9999,")


@pytest.mark.parametrize("transform", [tdfunc.vmap, tdfunc.grad, lambda f: tdfunc.jit(f, compile=False)])
def test_inside_a_transform_no_value_is_read(transform, recwarn):
    shown = []

    def show(tree):
        shown.append(repr(tree) + tree._repr_html_())
        return tree["x"].sum()

    transform(show)(tdfunc.freeze({"x": [0.375, 0.375]}, [2]))
    assert "float32" in shown[0] and "0.375" not in shown[0] and not recwarn


def test_many_ragged_rows_are_not_visited():
    count = printing.MAX_RAGGED_ROWS + 1
    tree = tdfunc.lazy_stack([tdfunc.freeze({"x": torch.zeros(i % 3)}) for i in range(count)])
    assert Page(tree).cells("x")[:3] == [f"[{count}]", "[...]", "ragged"]
    assert f"ragged[{count}, ...]" in repr(tree) and f"float32[{count - 1}, *]" in repr(tree[1:])


def test_many_keys_are_left_out_but_counted():
    x = torch.zeros(25)
    page = Page(tdfunc.freeze({f"k{i}": x for i in range(10_000)}))
    assert page.cells("FrozenTensorDict")[-2:] == ["1 MB", "10,000 leaves"]
    assert (
        page.rows[-1].strip() == f"... {10_000 - display.MAX_KEYS_IN_HTML:,} more"
        and len(page.rows) == display.MAX_KEYS_IN_HTML + 2
    )


def test_a_large_nested_tree_shows_its_top_level_and_folds_the_rest():
    x = torch.zeros(())
    page = Page(
        tdfunc.freeze({(f"a{i}", f"b{j}", f"c{k}"): x for i in range(25) for j in range(20) for k in range(20)})
    )
    visible = [line.split()[0] for line, hidden in zip(page.lines, page.hidden, strict=True) if not hidden]
    assert visible == ["key", "FrozenTensorDict", *[f"a{i}" for i in range(25)]]
    assert len(page.rows) <= 2 * display.MAX_ROWS


def test_long_text_is_cut():
    page = Page(tdfunc.freeze({"a" + "k" * 10_000 + "z": "v" * 10_000}))
    assert len(page.rows[1]) < 200 and page.rows[1].split()[0][::59] == "az"


class Loud:
    def __repr__(self):
        return "<i>one\ntwo</i>"


def test_text_stays_text():
    class Named(tdfunc.TensorDict): ...

    Named.__name__ = "<u>"
    source = {"<script>": "</pre>&amp;", "value": Loud(), "child": Named({}, [1])}
    page = Page(Named(source, [1], names=['"><img onerror=x>']))
    assert page.tags == OUR_TAGS and page.attributes == {"style", "open"}
    for text in ("'<script>'", "'</pre>&amp;'", "<i>one two</i>", "<u> ", "<u>, 0 leaves", '"><img onerror=x>'):
        assert any(text in row for row in page.rows)


@given(text=st.text(st.characters() | st.sampled_from("<>&\"'\n\ud800"), min_size=1, max_size=2))
def test_any_text_stays_on_its_line(text):
    tree = tdfunc.freeze({text: text}, [1], names=[text])
    page = Page(tree)
    assert page.tags == OUR_TAGS and all(row.isprintable() for row in page.rows) and page.rows[1].endswith(repr(text))


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    config = Config({"HistoryManager": {"enabled": False}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell puts its own there
        shell = InteractiveShell(config=config, ipython_dir=str(tmp_path_factory.mktemp("ipython")))

    def complete(tree, line):
        completer = IPCompleter(shell, namespace={"tree": tree}, global_namespace={}, use_jedi=False)
        with provisionalcompleter():
            return {line[: found.start] + found.text for found in completer.completions(line, len(line))}

    return complete


@every_kind
def test_tab_completes_keys(complete, make):
    assert complete(make(), 'tree["ob') == {'tree["obs'}


def test_tab_completes_nested_keys_and_fields(complete):
    assert complete(sample(), 'tree["o') == {'tree["obs', 'tree["odd key'}
    assert complete(sample(), 'tree["obs", "p') == {'tree["obs", "pixels'}
    assert complete(KINDS["tensorclass"](), "tree.ob") == {"tree.obs"}


@every_kind
def test_treescope_renders_through_the_hook(make):
    tree = make()
    text = treescope.render_to_text(tree)
    assert text.startswith(type(tree).__name__ + "({") and "'obs': " in text and printing.settings(tree) in text


def test_treescope_gets_paths_plain_values_and_few_keys():
    tree, seen = sample().update({"env": "maze", **{f"k{i}": torch.zeros(4) for i in range(100)}}), {}

    def note(value, path):
        seen[path] = value

    with treescope.active_autovisualizer.set_scoped(note):
        text = treescope.render_to_text(tree)
    assert seen["['obs']['pixels']"] is tree["obs", "pixels"] and type(seen["['env']"]) is str
    assert f"... {104 - display.MAX_KEYS_IN_HTML} more" in text and "['k99']" not in seen


def test_showing_a_tree_imports_neither_treescope_nor_ipython():
    code = (
        "import sys, tdfunc; tdfunc.freeze({'x': 1})._repr_html_(); print({'treescope', 'IPython'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
