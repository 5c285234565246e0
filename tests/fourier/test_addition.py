"""The circuit that adds: on a planted one, against hooks written by hand, and on models that have none."""

from dataclasses import replace

import pytest
import torch

import mechfourier as mf
from tests import planted_adder, tiny

TASK = planted_adder.task(planted_adder.SPELLED_OUT)


@pytest.fixture(scope="module")
def report():
    options = {"validation": TASK.validation, "train": TASK.train, "only": ["score", "circuit", "accounts"]}
    return mf.analyse_fourier(planted_adder.table_adder(), TASK.test, **options)


def test_the_planted_heads_and_tables_are_found_and_named(report):
    found = report["circuit"]
    assert found.routes[["route", "heads", "verdict"]].values.tolist() == [
        [route, 2, "found"] for route in ("units", "tens", "carry")
    ]
    edges = found.table.set_index(["start", "end"])["recovery"].sort_index()
    for place in ("units", "tens"):
        fetched = [edges[f"{operand}'s {place}", f"head 1.{head}"].item() for operand in "ab" for head in (0, 1)]
        assert fetched == pytest.approx([1, 0, 0, 1], abs=0.01)
    neurons = found.nodes.query("site == 'neuron'")
    assert neurons.groupby("route")["layer"].agg(set).to_dict() == {"units": {1}, "tens": {2}, "carry": {1}}
    assert (neurons["node"] == "tables of a and b").mean() > 0.9
    assert report["accounts"] is found.accounts["answer"]
    assert "The tens go through heads 1.0 and 1.1 to" in found.summary()
    assert found.summary().endswith("tables beat waves.")


def test_an_edge_from_a_head_to_neurons_equals_hooks_written_by_hand(report):
    model, found = planted_adder.table_adder(), report["circuit"]
    task = replace(TASK, train_facts=())
    ours, theirs = (own[:24].encode(model) for own in task.pairs("tens"))
    units = found.nodes.query("route == 'tens' and node == 'tables of a and b'")["unit"].tolist()
    head, neurons = "blocks.1.attn.hook_z", "blocks.2.mlp.hook_post"

    def run(batch, name=head, index=(), values=None):
        def patch(x, hook):
            x = x.clone()
            x[:, -1, index] = values[name][:, -1, index]
            return x

        with model.hooks([(name, patch)] if index else []), torch.no_grad():
            logits, cache = model.run_with_cache(batch.tokens)
        return (logits[range(24), -1, theirs.answer_ids] - logits[range(24), -1, ours.answer_ids]).sum(), cache

    (before, _), (after, source) = run(ours), run(theirs)
    through = run(ours, neurons, units, run(ours, head, [0], source)[1])[0]
    edge = found.table.query("route == 'tens' and start == 'head 1.0' and end == 'tables of a and b'")
    assert edge["recovery"].item() == pytest.approx(float((through - before) / (after - before)), abs=1e-3)


def test_the_page_opens_with_the_diagram(report):
    html = report.html().partition("<main")[2]
    assert html.index("head 1.0") < html.index("<nav>") < html.index(report["score"].summary())


def test_errors_are_counted_with_a_carry_and_without():
    model, carries = planted_adder.table_adder(), [a % 10 + b % 10 >= 10 for a, b in TASK.test.operands]
    carrying = [10 * a + b for a in range(10) for b in range(10 - a, 10)]
    with mf.patched(model, mf.Intervention(torch.zeros_like, sites="neuron", layers=1, units=carrying)):
        found = mf.fourier.trace_addition(model, TASK, pairs=8, controls=1)
    assert found.errors["wrong"].tolist() == [sum(carries), sum(carries), 0]
    assert found.errors["problems"].tolist() == [82, sum(carries), 82 - sum(carries)]


def test_an_untrained_model_has_no_circuit_and_few_sections():
    task = mf.addition(operands=range(10, 20), templates="{a}+{b}=")
    report = mf.analyse_fourier(tiny.loaded("gpt2"), task.test, validation=task.validation, train=task.train)
    assert report["circuit"].summary().endswith("and no circuit that adds was found in it.")
    assert report["circuit"].figures() == []
    assert {"accounts", "reconstruction", "ablation"} <= report.skipped.keys()
    contents, _, rest = report.html().partition("<main")[2].partition("Left out")
    for name in ("lens", "embeddings", "clusters", "probes"):
        assert f">{report[name].title}</h2>" not in contents
        assert f">{report[name].title}</h2>" in mf.Report([report[name]]).html()
        assert f"Nothing found, {name}" in rest


def test_other_tasks_are_refused():
    with pytest.raises(mf.InputError, match="task of sums"):
        mf.fourier.trace_addition(tiny.loaded("gpt2"), mf.subtraction(operands=range(20)))


def test_bad_nodes_are_explained(report):
    nodes = report["circuit"].nodes.query("route == 'tens'")
    too_high = nodes.assign(unit=nodes["unit"].where(nodes["site"] == "head", 10**6))
    for bad, message in ((nodes[2:], "with some heads"), (nodes[["site"]], "takes a table"), (too_high, "neurons")):
        with pytest.raises(mf.InputError, match=message):
            mf.trace_edges(planted_adder.table_adder(), *TASK.pairs("tens"), bad)
