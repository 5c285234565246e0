import pytest
import torch

import mechfourier as mf
from tests import tiny
from tests.fourier.test_lens import number_ids
from tests.fourier.test_mathematics import slow_basis

MLP = "blocks.1.hook_mlp_out"


@pytest.mark.parametrize("convention", ["exact", "paper"])
@pytest.mark.parametrize(
    ("make", "removed"),
    [
        (mf.high_pass, [1, 2, 3]),
        (mf.low_pass, list(range(4, 21))),
        (lambda **options: mf.single_pass(period=5, **options), [k for k in range(1, 21) if k != 8]),
        (lambda **options: mf.remove_periods([2, 2.5], components=3, hold=[], **options), [20, 16, 3]),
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


def test_a_period_at_the_cutoff_is_high():
    model = tiny.loaded("gpt2")
    assert mf.low_pass(cutoff_period=10).components(model) == list(range(4, 21))
    assert mf.high_pass(cutoff_period=10).components(model) == [1, 2, 3]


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
    with mf.patched(
        model, mf.low_pass(sites="mlp", layers=1, keep_mean=mf.Study(model, problems[1:]).mean(sites="mlp"))
    ):
        torch.testing.assert_close(model.run_with_cache(problems[0].encode(model).tokens)[1][MLP][0, -1], got)
    with pytest.raises(mf.InputError, match="no mean for"):
        mf.low_pass(keep_mean=mf.Study(model, problems).mean(sites="mlp")).hooks(model)


def spectra_of(chosen, model, vectors):
    """The coefficients of some vectors before a filter and after it."""
    ((_, hook),) = chosen.hooks(model)
    return [mf.spectrum(model, x).coefficients for x in (vectors, hook(vectors[:, None], hook=None)[:, 0])]


def test_holding_other_peaks_leaves_them_exactly_as_they_were():
    model, x = tiny.loaded("gpt2"), torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    held, place = [0, 15, 19], {"sites": "mlp", "layers": 1}
    before, plain = spectra_of(mf.remove_periods(5, hold=[], **place), model, x)
    assert (plain - before)[:, held].abs().mean() > 0.05 * before.abs().mean()
    chosen = mf.remove_periods(5, hold=[2, 2.5, 5], hold_components=1, **place)
    _, after = spectra_of(chosen, model, x)
    assert after[:, 7].abs().max() < 1e-5
    torch.testing.assert_close(after[:, held], before[:, held], atol=1e-5, rtol=0)
    basis, ((_, hook),) = chosen.basis(model), chosen.hooks(model)
    change = x - hook(x[:, None], hook=None)[:, 0]
    torch.testing.assert_close(change @ basis @ basis.T, change, atol=1e-5, rtol=0)
    assert len({chosen, mf.remove_periods(5, **place), mf.remove_periods(5, hold=[], **place)}) == 3


@pytest.mark.parametrize(("period", "component"), [(5, 8), (2, 20)])
def test_by_default_a_removal_spares_all_the_other_waves(period, component):
    model, x = tiny.loaded("gpt2"), torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    spectra = torch.einsum("kpn,wn->kpw", slow_basis(40, "exact"), logits_of(model, torch.eye(64)).double())
    own = spectra[component - 1][: 1 if period == 2 else 2]
    others = spectra[torch.arange(20) != component - 1].flatten(0, 1)
    gram = others.T @ others
    cheap = torch.linalg.solve(torch.eye(64) + 10 * gram / gram.diagonal().mean(), own.T)
    wanted = x - (cheap @ torch.linalg.solve(own @ cheap, own @ x.double().T)).T.float()
    chosen = mf.remove_periods(period, sites="mlp", layers=1)
    ((_, hook),) = chosen.hooks(model)
    torch.testing.assert_close(hook(x[:, None], hook=None)[:, 0], wanted, atol=1e-5, rtol=1e-4)
    assert chosen.leakage(model) < 0.1 * mf.remove_periods(period, hold=[]).leakage(model)


def test_more_held_waves_than_the_model_can_keep_apart_are_refused():
    plain, tokenizer = tiny.plain("gpt2", hidden_size=32)
    with pytest.raises(mf.InputError, match="Hold fewer"):
        mf.remove_periods(5, hold_components=range(1, 21)).hooks(mf.load(plain, tokenizer=tokenizer))


def slow_waves(periods):
    angles = 2 * torch.pi * torch.arange(40.0)[:, None] / torch.tensor(periods)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1)
    return waves - waves.mean(0)


def logits_of(model, x):
    plain = tiny.pair("gpt2")[0]
    logits = ((x - x.mean(-1, keepdim=True)) * plain.transformer.ln_f.weight) @ plain.lm_head.weight[
        number_ids(model)
    ].T
    return (logits - logits.mean(-1, keepdim=True)).detach()


@pytest.mark.parametrize("periods", [[5], [7], [7, 8, 13.5], [40 / k for k in range(1, 20)]])
def test_periods_on_and_between_bins_are_removed_and_leakage_is_the_rest_of_the_change(periods):
    model, chosen = tiny.loaded("gpt2"), mf.remove_periods(periods, sites="mlp", layers=1)
    ((_, hook),), waves = chosen.hooks(model), slow_waves(periods)
    before, after = logits_of(model, torch.eye(64)), logits_of(model, hook(torch.eye(64)[:, None], hook=None)[:, 0])
    assert (after @ waves).abs().max() < 1e-4 * (before @ waves).abs().max()
    change = (before - after).T
    elsewhere = change - waves @ torch.linalg.lstsq(waves, change).solution
    assert chosen.leakage(model) == pytest.approx(float(elsewhere.square().sum() / change.square().sum()), abs=1e-4)
    assert chosen.components(model) == pytest.approx([40 / period for period in periods])


def test_leakage_on_problems_is_that_of_their_own_activations():
    model, problems, chosen = tiny.loaded("gpt2"), tiny.problems(6), mf.remove_periods(5, sites="mlp", layers=1)
    before, after = spectra_of(chosen, model, mf.activations(model, problems, sites="mlp", layers=1)["mlp", 1])
    power = (before - after).abs().square().sum(0)
    assert chosen.leakage(model, problems) == pytest.approx(float(1 - power[7] / power.sum()), abs=1e-5)


def test_steering_between_bins_moves_that_wave():
    model, x = tiny.loaded("gpt2"), torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
    ((_, hook),) = mf.steer(2, [7, 10]).hooks(model)
    before, after = (
        torch.complex(*torch.linalg.lstsq(slow_waves([7, 10]), logits_of(model, y).T).solution.view(2, 2))
        for y in (x, hook(x[None], hook=None)[0])
    )
    torch.testing.assert_close(after, before * torch.exp(2j * torch.pi * 2 / torch.tensor([7, 10])), atol=1e-5, rtol=0)


def test_a_filter_that_would_leave_nothing_is_refused():
    plain, tokenizer = tiny.plain("gpt2", hidden_size=32)
    with pytest.raises(mf.InputError, match="removes 33 directions, but the model is only 32 wide"):
        mf.low_pass().hooks(mf.load(plain, tokenizer=tokenizer))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mf.single_pass(7), r"between components 5 \(period 8\) and 6"),
        (lambda: mf.remove_periods(7, convention="paper"), "between components"),
        (lambda: mf.remove_periods(3, numbers=tiny.WEEKDAYS), "between components"),
        (lambda: mf.remove_periods(5, hold=True), "hold=True must be a number"),
        (lambda: mf.remove_periods(torch.linspace(3, 4, 99)), "99 periods are chosen"),
        (lambda: mf.steer(1, 5, layers=[1, 2]), "once for each"),
        (lambda: mf.steer(1, 5, sites=["resid", "mlp"]), "once for each"),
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


@pytest.mark.parametrize("make", [mf.low_pass, lambda **options: mf.steer(1, 5, **options)])
def test_an_option_that_no_filter_takes_is_refused(make):
    with pytest.raises(TypeError, match="seed"):
        make(seed=1)
