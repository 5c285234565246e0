"""The Fourier analyses on models without a tokenizer: they work round the circle, in frequencies, or say why not."""

import re

import pytest
import torch

import mechfourier as mf
from mechfourier import fourier
from mechfourier.core.result import readable_overview
from tests import tiny


@pytest.fixture(scope="module")
def clock(shared):
    model = mf.load(shared / "models/modular-addition/clock.safetensors")
    return model, fourier.modular_problems(model, 59)


def accuracy(model, problems, change):
    with mf.patched(model, change):
        return mf.evaluate(model, problems).accuracy


def test_a_frequency_that_the_clock_does_not_use_is_not_blamed(clock):
    model, problems = clock
    assert accuracy(model, problems, mf.remove_periods(components=14)) == 1
    assert accuracy(model, problems, mf.steer(2, components=14)) == 1
    assert accuracy(model, problems, mf.remove_periods(components=14, hold_components=[13, 16, 21])) == 1
    plain = mf.remove_periods(components=14, hold=[])
    assert accuracy(model, problems, plain) == pytest.approx(0.753, abs=0.001)
    assert plain.leakage(model, problems[::13]) > 0.9
    assert accuracy(model, problems, mf.remove_periods(components=13)) < 0.6
    unused = {k: mf.remove_periods(components=k) for k in range(1, 30) if k not in (13, 16, 21)}
    assert mf.sweep(model, problems[::13], unused, controls=0).table["accuracy"].min() == 1


def test_the_lens_and_the_experiments_find_the_clocks_frequencies_unasked(clock):
    model, problems = clock[0], clock[1][::13]
    lens = mf.fourier_lens(model, problems)
    assert lens.overview()["frequency"].tolist() == [13, 16, 21]
    assert (lens.peaks()["period"] == 59 / lens.peaks()["frequency"]).all()
    assert set(fourier.embedding_spectrum(model).peaks()["frequency"]) >= {13, 16, 17, 21}
    assert set(fourier.single_pass_analysis(model, problems).table["frequency"]) == {13, 16, 21}
    planes = fourier.fit_planes(model, clock[1][::7])
    assert planes.periods == (59 / 21, 59 / 16, 59 / 13) and "at frequencies 21, 16" in planes.summary()
    assert fourier.steering_test(model, problems, shifts=[40], controls=0).table["moved"].tolist() == [1]


def test_errors_go_the_shorter_way_round(clock):
    model, problems = clock[0], clock[1][::13]
    with mf.patched(model, mf.steer(-3, components=[13, 16, 21])):
        result = fourier.error_analysis(model, problems)
    assert set(result.errors["error"]) == {-3} and result.table["modulus"].tolist() == [59]
    assert "100% are off by less than 6" in result.summary()
    with pytest.raises(mf.InputError, match="divisors of 59"):
        fourier.error_analysis(model, problems, moduli=[10])


def every_analysis(model, problems):
    waves, few = {"components": [2, 3]}, {"controls": 1}
    yield mf.fourier_lens(model, problems)
    yield mf.ablate(model, problems, cutoff_period=4, controls=0)
    yield fourier.attribute(model, problems)
    yield fourier.causal_map(model, problems, **waves, **few)
    yield fourier.steering_test(model, problems, shifts=[1], **waves, **few)
    yield fourier.single_pass_analysis(model, problems, **waves)
    yield fourier.minimal_periods(model, problems[::2], problems[1::2], **few)
    yield fourier.error_analysis(model, problems)
    yield fourier.head_lens(model, problems)
    yield fourier.number_logits(model, problems[0])
    yield fourier.reconstruct(model, problems[0])
    yield fourier.compare({"one": model}, problems)
    yield fourier.embedding_spectrum(model, numbers=11)
    yield mf.spectrum(model, model.W_E, numbers=11)
    planes = fourier.fit_planes(model, problems[::2], periods=[11 / 2], **few)
    yield planes
    yield fourier.plane_effects(model, planes, problems, **few)
    yield fourier.period_effects(model, planes, problems, **few)
    yield fourier.plane_writers(model, planes, problems, problems, **few)
    yield fourier.lens_agreement(model, planes, **few)
    if not model.cfg.attn_only:
        yield fourier.period_neurons(model, problems, component=2, top=3, **few)
        yield mf.outlier_overlap(model, problems, [1, 2], periods=[11 / 2], **few)


@pytest.mark.parametrize("changes", [{"attn_only": True}, {"normalization_type": "LN", "d_vocab_out": 12}], ids=str)
def test_every_analysis_speaks_in_frequencies_of_the_residues_alone(changes):
    model = tiny.toy(**changes)
    problems = fourier.modular_problems(model, 11)[::3]
    for result in every_analysis(model, problems):
        assert result.provenance.get("numbers", [0, 10]) == [0, 10], result.title
        columns = readable_overview(result).columns
        headings = [column.heading for column in columns]
        assert all(column.sentence for column in columns), result.title
        assert "period" not in headings or headings.index("frequency") < headings.index("period"), result.title
        assert "period" not in result.summary(), result.title
        if "attn_only" not in changes:
            shown = re.findall(r'"(?:text|name)":"([^"]*)"', "".join(figure.to_json() for figure in result.figures()))
            assert not [text for text in shown if "period" in text], result.title


def test_a_filter_whose_circle_holds_the_equals_sign_is_refused():
    model = tiny.toy(d_vocab_out=12)
    problems = fourier.modular_problems(model, 11)
    with pytest.raises(mf.InputError, match="Give the filter numbers=11"):
        accuracy(model, problems, mf.remove_periods(components=2))
    filters = {"open": mf.remove_periods(components=2), "given": mf.remove_periods(components=2, numbers=11)}
    assert mf.sweep(model, problems, filters, controls=0).table["loss"].round(5).duplicated().tolist() == [
        False,
        False,
        True,
    ]
    with mf.patched(model, mf.single_pass(component=2, sites="resid", numbers=11)):
        spectrum = mf.fourier_lens(model, problems).overview()
    assert spectrum["frequency"].tolist() == [2]
    # An operand that happens to be the largest id is no sign.
    fixed_operand = mf.Problems.from_tokens([[11, b] for b in range(1, 5)], range(4))
    assert mf.fourier_lens(model, fixed_operand).cycle == 12


def test_the_usual_sites_of_a_model_without_mlps_are_its_attention():
    model = tiny.toy(attn_only=True)
    problems = fourier.modular_problems(model, 11)
    filters = {"usual": mf.remove_periods(components=2), "attn": mf.remove_periods(components=2, sites="attn")}
    intact, usual, attention = mf.sweep(model, problems, filters, controls=0).table["loss"]
    assert usual == pytest.approx(attention) != intact
    with pytest.raises(mf.InputError, match="attention only"):
        accuracy(model, problems, mf.Intervention(torch.zeros_like, sites="mlp"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (fourier.fit_helix, "operand_grid"),
        (fourier.operand_spectrum, "operand_grid"),
        (fourier.probe_residues, "operand_grid"),
        (fourier.embedding_clusters, "modular_analysis"),
        (fourier.audit_tokenizer, "no tokenizer"),
        (lambda model: fourier.digit_lens(model, fourier.modular_problems(model, 11)), "no digits"),
        (lambda model: mf.spectrum(model, model.W_E, convention="paper"), "between the bins"),
    ],
)
def test_what_needs_text_or_a_line_of_numbers_is_refused(call, message):
    with pytest.raises(mf.InputError, match=message):
        call(tiny.toy())
