"""A push is as long as the real run's change, vector by vector and layer by layer."""

import pytest
import torch

import mechfourier as mf
from mechfourier.engine.samples import Samples
from mechfourier.engine.shortcuts import plan_for
from mechfourier.interventions.controls import Draws
from mechfourier.models.backends import backend_of
from tests import tiny


@pytest.mark.parametrize("fast", [True, False])
def test_a_push_moves_every_vector_as_far_as_zeroing_does_in_its_own_run(fast):
    plain, tokenizer = tiny.plain("bert")
    plain.bert.embeddings.LayerNorm.bias.data[17] = 9  # The stream carries it, so only the first removal is large.
    backend, text = backend_of(mf.load(plain, tokenizer=tokenizer)), tiny.texts(1)[0]
    inputs, norms = tokenizer(text, return_tensors="pt"), [own.output.LayerNorm for own in plain.bert.encoder.layer]

    def run_plainly(change):
        handles = [norm.register_forward_hook(lambda _, args, x: change(x)) for norm in norms]
        state = plain.bert(**inputs)[0][0].detach()
        for handle in handles:
            handle.remove()
        return state

    moves = []

    def zero(x):
        moves.append(-x * (torch.arange(64) == 17))
        return x + moves[-1]

    run_plainly(zero)
    assert moves[0].norm() > 4 * moves[1].norm()
    drawn = Draws(3).pushes(*mf.Study(backend.model).bind(mf.zero_dims(17)))
    conditions, last = {push: [push] for push in drawn}, backend.last_residual
    with mf.options(fast=fast), torch.no_grad():
        samples = Samples(backend, [text], scored=False)
        batch = samples.batch([0], plan_for(backend, list(conditions.values()), "all"))
        for push, reading in batch.run_each(conditions, points=[last], logits=False):
            turned = [push.turn(move) for move in moves]
            torch.testing.assert_close(torch.cat(turned).norm(dim=-1), torch.cat(moves).norm(dim=-1))
            wanted = run_plainly(lambda x, turned=turned: x + turned.pop(0))
            torch.testing.assert_close(reading.states[last], wanted, atol=1e-4, rtol=1e-4)
