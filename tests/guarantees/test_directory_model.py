"""A directory under any order of adding, thinning, reopening, resuming, rivals and crashes."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)
from torch import nn

import torch_bayes as tb


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(write):
    """Dies just before that change to the disk. Nothing changes it after that, as in a kill."""
    left = [write]

    def mortal(name):
        original = getattr(Path, name)

        def change(path, *arguments, **options):
            if name != "open" or arguments[0] != "rb":
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
            return original(path, *arguments, **options)

        return mock.patch.object(Path, name, change)

    with mortal("open"), mortal("replace"), mortal("unlink"), contextlib.suppress(Killed):
        yield


class Directory(RuleBasedStateMachine):
    """The chain counts: after step n its one weight is n. So ``kept``, its steps, tells it all."""

    @initialize(most=st.sampled_from([None, 3, 4]))
    def start(self, most):
        self.folder, self.most = Path(tempfile.mkdtemp()), most
        self.model = nn.Linear(1, 1, bias=False)
        self.kept, self.others, self.is_tidy = [], 0, True
        self.reopen()

    def teardown(self):
        shutil.rmtree(self.folder)

    def opened(self):
        return tb.Samples(self.model, directory=self.folder, max_samples=self.most)

    def sampler_at(self, step):
        sampler = tb.SGLD(
            self.model.parameters(), 1.0, num_data=1, weight_decay=0, temperature=0, seed=0
        )
        nn.init.zeros_(self.model.weight)
        self.model.weight.grad = -torch.ones(1, 1)
        for _ in range(step):
            sampler.step()
        return sampler

    def run(self, start, steps):
        with self.samples.collect(sampler := self.sampler_at(start)):
            for _ in range(steps):
                sampler.step()

    def on_disk(self, chain=0):
        reader = tb.Samples(self.model, directory=self.folder)
        rows = [row for row, own in enumerate(reader.chains) if own == chain]
        steps = [int(reader[row]["weight"]) for row in rows]
        assert chain or steps == [reader.steps[row] for row in rows]
        return steps, float(reader.weights[rows].sum())

    @property
    def last(self):
        return max(self.kept, default=0)

    @rule()
    def reopen(self):
        self.samples = self.opened()

    @rule(back=st.integers(0, 3), steps=st.integers(1, 4))
    def resume(self, back, steps):
        start = max(0, self.last - back)
        self.run(start, steps)
        due = [step for step in self.kept if step <= start] + [*range(start + 1, start + steps + 1)]
        self.kept, self.is_tidy = self.on_disk()[0], True
        assert len(self.kept) == min(len(due), self.most or len(due))
        assert set(self.kept) <= set(due)
        assert (self.kept[0], self.last) == (due[0], due[-1])

    @rule(back=st.integers(0, 3), steps=st.integers(1, 3), write=st.integers(0, 14))
    def crash(self, back, steps, write):
        start, before = max(0, self.last - back), self.kept
        with killed_at(write):
            self.run(start, steps)
        self.kept, self.is_tidy = self.on_disk()[0], False
        safe = [step for step in before if step <= start]
        assert set(self.kept) <= {*before, *range(start + 1, start + steps + 1)}
        assert len(self.kept) >= min(len(safe), self.most or len(safe))
        assert self.most or self.kept == [*range(1, self.last + 1)]
        self.reopen()

    @precondition(lambda self: self.most is None)
    @rule()
    def add_to_another_chain(self):
        with self.samples.collect(self.sampler_at(self.last)):
            self.opened().add(chain=1)
        self.others, self.is_tidy = self.others + 1, True
        self.reopen()

    @rule()
    def second_writer(self):
        with self.samples.collect(self.sampler_at(self.last)):
            rival, listing = self.opened(), sorted(self.folder.iterdir())
            for call in (rival.add, rival.collect(self.sampler_at(0)).__enter__):
                with pytest.raises(FileExistsError, match="Another writer"):
                    call()
            assert sorted(self.folder.iterdir()) == listing

    @rule()
    def stale_writer(self):
        stale = self.opened()
        self.resume(0, 2)
        with pytest.raises(FileExistsError, match="open the directory again"):
            stale.add()

    @precondition(lambda self: self.kept and self.is_tidy)
    @rule(index=st.integers(0, 20))
    def misplace_a_draw(self, index):
        paths = sorted(self.folder.glob("chain0-draw*"))
        path = paths[index % len(paths)]
        path.rename(aside := self.folder / "aside")
        with pytest.warns(UserWarning, match=f"^1 of the .* missing, the first being {path.name}"):
            self.opened()
        aside.rename(path)

    @invariant()
    def holds_what_it_must(self):
        steps, weight = self.on_disk()  # Which would warn, were a draw missing.
        assert steps == self.kept
        assert weight == pytest.approx(self.last)  # No step's weight is lost, or counts twice.
        assert len(self.on_disk(chain=1)[0]) == self.others
        assert not (self.is_tidy and any(self.folder.glob("*.tmp")))


TestDirectory = Directory.TestCase
TestDirectory.settings = settings(max_examples=25, stateful_step_count=12)
