import pytest

from tests import tiny


class SavedModels(dict):
    """The folder of a tiny model of each family, saved as a user would have it when it is first asked for."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, family):
        self[family] = self.root / family
        for part in tiny.vit(num_labels=2) if family == "vit" else tiny.plain(family):
            part.save_pretrained(self[family])
        return self[family]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return SavedModels(tmp_path_factory.mktemp("models"))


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
