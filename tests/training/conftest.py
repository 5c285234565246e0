import pytest

from tests import tiny


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny models saved as a user would have them, by family."""
    root = tmp_path_factory.mktemp("models")
    made = {family: tiny.plain(family) for family in ("gpt2", "llama", "bert")} | {"vit": tiny.vit(num_labels=2)}
    for family, (model, preprocessor) in made.items():
        model.save_pretrained(root / family)
        preprocessor.save_pretrained(root / family)
    return {family: root / family for family in made}


@pytest.fixture
def interrupt(monkeypatch):
    """Call it with a step to make the next training stop there, as a kill would."""
    from transformers import Trainer

    def at(step, skip=0):
        original, remaining = Trainer.training_step, [skip]

        def training_step(self, *args, **kwargs):
            if self.state.global_step == step:
                remaining[0] -= 1
                if remaining[0] < 0:
                    monkeypatch.setattr(Trainer, "training_step", original)
                    raise KeyboardInterrupt
            return original(self, *args, **kwargs)

        monkeypatch.setattr(Trainer, "training_step", training_step)
        return pytest.raises(KeyboardInterrupt)

    return at
