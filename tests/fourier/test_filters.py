import pytest
import torch

import mechfourier as mf
from tests import tiny
from tests.fourier.test_lens import number_ids
from tests.fourier.test_mathematics import slow_basis

pytestmark = pytest.mark.both_versions
MLP = "blocks.1.hook_mlp_out"


@pytest.mark.parametrize("convention", ["exact", "paper"])
@pytest.mark.parametrize(
    ("make", "removed"),
    [
        (mf.high_pass, [1, 2, 3]),
        (mf.low_pass, list(range(4, 21))),
        (lambda **options: mf.single_pass(period=5, **options), [k for k in range(1, 21) if k != 8]),
        (lambda **options: mf.remove_periods([2, 2.5], components=3, **options), [20, 16, 3]),
    ],
)
def test_a_filter_is_the_papers_constrained_least_squares(make, removed, convention):
    plain, model = tiny.pair("gpt2")
    readout = plain.lm_head.weight[number_ids(model, 40 + (convention == "paper"))].detach().double()
    if convention == "exact":
        readout = readout * plain.transformer.ln_f.weight.detach() @ (torch.eye(64) - 1 / 64).double()
    rows = slow_basis(len(readout), convention)[torch.tensor(removed) - 1].flatten(0, 1) @ readout
    rows = rows[rows.norm(dim=1) > 1e-9]
    x = torch.randn(64, generator=torch.Generator().manual_seed(0))
    # The Lagrange conditions of "nearest y with rows @ y = 0", as one linear system.
    system = torch.cat([torch.cat([torch.eye(64), rows.T], 1), torch.cat([rows, torch.zeros(len(rows), len(rows))], 1)])
    wanted = torch.linalg.solve(system, torch.cat([x, torch.zeros(len(rows))]).double())[:64].float()
    chosen = make(sites="mlp", layers=1, convention=convention)
    ((_, hook),) = chosen.hooks(model)
    once = hook(x[None, None], hook=None)
    torch.testing.assert_close(once[0, 0], wanted, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(hook(once, hook=None), once, atol=1e-5, rtol=1e-4)
    basis = chosen.basis(model)
    assert (chosen.components(model), basis.shape) == (removed, (64, len(rows)))
    torch.testing.assert_close(x - basis @ (basis.T @ x), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_the_removed_band_is_gone_from_the_lens(family):
    model, problems = tiny.loaded(family), tiny.problems(8)
    before = mf.fourier_lens(model, problems).table
    with mf.patched(model, mf.low_pass(sites="attn", layers=[0, 2]), mf.high_pass(sites="mlp")):
        left = before.assign(share=mf.fourier_lens(model, problems).table["magnitude"] / before["magnitude"])
    gone = left.eval("(site == 'attn' and layer != 1 and period <= 10.4) or (site == 'mlp' and period > 10.4)")
    assert left["share"][gone].max() < 1e-4
    assert left["share"][~gone].min() > 0.01


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_folding_changes_no_ablation(family):
    tables = [
        mf.ablate(model, tiny.problems(), controls=0).table for model in (tiny.loaded(family), tiny.folded(family))
    ]
    assert tables[1]["loss"].to_numpy() == pytest.approx(tables[0]["loss"].to_numpy(), abs=1e-4)


def test_gradients_flow_through_a_filter():
    model, blur = tiny.loaded("gpt2"), mf.low_pass(sites="mlp", layers=1)
    nudge = torch.zeros(64, requires_grad=True)
    with mf.patched(model, (MLP, lambda x, hook: x + nudge), blur):
        (gradient,) = torch.autograd.grad(model("Total of 3")[0, -1, 5], nudge)
        assert gradient.norm() > 1e-3
    nudge = torch.zeros(64, requires_grad=True)
    with mf.patched(model, (MLP, lambda x, hook: torch.cat([x[:, :-1], x[:, -1:] + nudge], 1)), blur):
        (gradient,) = torch.autograd.grad(model("Total of 3")[0, -1, 5], nudge)
    assert (blur.basis(model).T @ gradient).norm() < 1e-4 * gradient.norm()


def test_a_filter_follows_changed_weights():
    plain, tokenizer = tiny.plain("gpt2")
    model, blur = mf.load(plain, tokenizer=tokenizer), mf.high_pass()
    before = blur.basis(model)
    (model.ln_final.w if tiny.ON_VERSION_3 else model.ln_final.weight).data[:30] *= 5
    assert not torch.allclose(before @ before.T, blur.basis(model) @ blur.basis(model).T, atol=0.01)


def test_keep_mean_filters_only_the_deviation():
    model, problems = tiny.loaded("gpt2"), tiny.problems(9)
    outputs = torch.stack([model.run_with_cache(problems[row].encode(model).tokens)[1][MLP][0, -1] for row in range(9)])
    chosen = mf.low_pass(sites="mlp", layers=1, keep_mean=problems[1:])
    with mf.patched(model, chosen):
        got = model.run_with_cache(problems[0].encode(model).tokens)[1][MLP][0, -1]
    basis = chosen.basis(model)
    torch.testing.assert_close(
        got, outputs[0] - basis @ (basis.T @ (outputs[0] - outputs[1:].mean(0))), atol=1e-5, rtol=1e-4
    )


def test_the_ablation_table_is_the_filters_one_by_one():
    model, problems = tiny.loaded("gpt2"), tiny.problems()
    table = mf.ablate(model, problems).table
    assert table[["removed", "sites", "rank"]].to_numpy().tolist() == [
        ["none", "none", 0],
        *([band, sites, rank] for band, rank in (("low", 6), ("high", 33)) for sites in ("both", "attn", "mlp")),
    ]
    with mf.patched(model, mf.low_pass(sites="attn")):
        assert table["loss"][5] == pytest.approx(mf.evaluate(model, problems).loss, abs=1e-5)
    assert table[["control_loss", "component_control_loss"]][1:].notna().all().all()
    blur = mf.low_pass(sites="mlp", layers=1)
    outputs = torch.stack(
        [model.run_with_cache(problems[row].encode(model).tokens)[1][MLP][0, -1] for row in range(24)]
    )
    share = ((outputs @ blur.basis(model)).norm() / outputs.norm()).item()
    assert mf.ablate(model, problems, filters={"mine": blur}).table["norm_removed"][1] == pytest.approx(share, rel=1e-4)


def test_the_controls_spare_a_planted_model_that_the_filter_breaks():
    model, problems = tiny.planted_periods([2, 5])
    row = mf.ablate(model, problems, filters={"parity": mf.remove_periods(2)}, controls=5).table.iloc[1]
    intact = mf.evaluate(model, problems).loss
    assert row["loss"] - intact > 0.5
    assert abs(row["control_loss"] - intact) < 0.2


def test_a_filter_that_would_leave_nothing_is_refused():
    plain, tokenizer = tiny.plain("gpt2", hidden_size=32)
    with pytest.raises(mf.InputError, match="removes 33 directions, but the model is only 32 wide"):
        mf.low_pass().hooks(mf.load(plain, tokenizer=tokenizer))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mf.single_pass(7), r"between components 5 \(period 8\) and 6"),
        (lambda: mf.single_pass(1.5), "no period"),
        (lambda: mf.remove_periods(components=[0]), "no component 0"),
        (lambda: mf.remove_periods([]), "No component"),
        (lambda: mf.high_pass(cutoff_period=99), "no low component"),
        (lambda: mf.high_pass(numbers=50), "41, which is not one token"),
        (lambda: mf.high_pass(convention="ours"), "'exact'"),
        (lambda: mf.high_pass(keep_mean=True), "takes the problems"),
    ],
)
def test_bad_filters_are_explained(make, message):
    with pytest.raises(mf.InputError, match=message):
        make().hooks(tiny.loaded("gpt2"))
