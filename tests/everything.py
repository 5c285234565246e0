"""One result of every kind, from tiny models with hostile names."""

import warnings

from PIL import Image

import mechfourier as mf
from mechfourier.training import FineTuning
from tests import planted_adder, tiny
from tests.fourier.planted import with_few_draws
from tests.training.test_pretraining import CORPUS, settings
from tests.training.test_removal import easy_task

HOSTILE = '=1+1 </script><script>console.error("ran")</script><b>$x$'


def one_of_each(folder):
    model, problems = tiny.planted_periods([2, 5, 8, 40])
    model.cfg.model_name, problems = (
        HOSTILE,
        mf.Problems([f"{HOSTILE} {prompt}" for prompt in problems.prompts], problems.answers),
    )
    plain, tokenizer = tiny.plain("bert")
    plain.save_pretrained(folder / "bert")
    tokenizer.save_pretrained(folder / "bert")
    toy = tiny.toy()
    toy.cfg.model_name = HOSTILE
    plain, tokenizer = tiny.planted_super_weight()
    massive = mf.load(plain, tokenizer=tokenizer)
    plain, processor = tiny.vit()
    vit = mf.load(plain, tokenizer=processor)
    massive.cfg.model_name = vit.cfg.model_name = HOSTILE
    adder, task = planted_adder.digit_adder(), planted_adder.task()
    planes = mf.fourier.fit_planes(adder, task.train[:200].at_digit(0))
    fresh = task.test[:16].at_digit(0)
    spelled_out = planted_adder.task(planted_adder.SPELLED_OUT)
    quick = FineTuning(epochs=1)
    with warnings.catch_warnings(action="ignore"), mf.options(progress=False):
        reports = [
            with_few_draws(mf.analyse_fourier)(model, problems[1::2], validation=problems[::2]),
            mf.analyse_outliers(tiny.loaded("bert"), [f"{HOSTILE} {text}" for text in tiny.texts()], dims=[3, 9]),
        ]
        others = [
            mf.fourier_lens(model, problems[:2], keep_coefficients=True),
            planes,
            mf.fourier.plane_effects(adder, planes, fresh, controls=2),
            mf.fourier.period_effects(adder, planes, fresh, controls=2),
            mf.fourier.plane_writers(adder, planes, task.validation[:16].at_digit(0), fresh, controls=2),
            mf.fourier.lens_agreement(adder, planes),
            circuit := mf.fourier.trace_addition(planted_adder.table_adder(), spelled_out, pairs=24),
            circuit.accounts["answer"],
            mf.trace_edges(planted_adder.table_adder(), *spelled_out.pairs("tens"), circuit.nodes[:8], controls=2),
            mf.fourier.find_prompt(planted_adder.memoriser()),
            mf.fourier.fit_helix(tiny.loaded("gpt2"), values=range(20)),
            mf.sweep(model, problems[:6], {HOSTILE: mf.remove_periods(5), "other": mf.zero_dims(3)}, controls=2),
            mf.trace(model, problems[:8], problems[8:16], exact=2, controls=2),
            mf.spectrum(model, model.W_E[:3]),
            mf.evaluate(tiny.loaded("bert"), tiny.texts(3)),
            mf.find_outliers(tiny.loaded("bert")),
            mf.outliers.prediction_tags(
                tiny.loaded("bert"), tiny.texts(4), 3, tagger=lambda text: [(0, len(text), HOSTILE)], controls=2
            ),
            mf.outliers.massive_activations(massive, tiny.texts(4), controls=2),
            mf.outliers.attention_sinks(massive, tiny.texts(2)),
            mf.outliers.super_weights(massive, tiny.texts(4), candidates=2, controls=2),
            mf.outliers.massive_dims(massive, tiny.texts(4), controls=2),
            mf.outliers.high_norm_patches(vit, [Image.new("RGB", (16, 16), "red")]),
            mf.outliers.quantization_damage(model, tiny.texts(2), bits=3, max_spared=1, candidates=2, controls=2),
            mf.fourier.compare({HOSTILE: model, "other": tiny.loaded("gpt2")}, problems[:8]),
            mf.outlier_overlap(model, problems[:8], [1, 5], periods=[5]),
            mf.fourier.modular_analysis(toy, 11),
            mf.fourier.modular_progress({HOSTILE: toy, "other": toy}, 11, train=[(0, 1)]),
            mf.fourier.operand_grid(toy, 11, head=0),
            mf.training.learning_curves("gpt2-addition"),
            mf.training.finetune_and_remove(
                folder / "bert", easy_task(), folder / "tuned", dims=3, seeds=0, settings=quick
            ),
            mf.training.pretrain(CORPUS, folder / "pre", schemes=["CHUNK"], **settings({"bert": folder / "bert"})),
            mf.training.emergence(folder / "pre/CHUNK", tiny.texts(), folder / "emergence"),
        ]
    return [result for report in reports for result in report.values()] + others
