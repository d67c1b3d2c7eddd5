"""What a recipe for tables provides."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from .columns import Inputs, Table

AUTO = "auto"
ROWS_AT_ONCE = 2000

Trial = dict[str, Any]
"""For one method on one split: its scores, its seconds, and its answers for the test rows."""


class Fits(abc.ABC):
    """A recipe's methods on one set of training rows, with answers in the table's own units."""

    #: The recipe's, that of the data which it takes by default, and that of its plot's file.
    name: ClassVar[str]
    example: ClassVar[str]
    plot_name: ClassVar[str]
    has_classes: ClassVar[bool]
    methods: ClassVar[tuple[str, ...]]
    default_methods: ClassVar[tuple[str, ...]]
    most_training_rows: ClassVar[Mapping[str, int]] = {}
    #: A trial's keys: those of its scores, with their titles, and that of its answers.
    scores: ClassVar[Mapping[str, str]]
    answers: ClassVar[str]

    def __init__(self, table: Table, rows: Tensor, effort: float, seed: int) -> None:
        self.inputs, self.y, self.classes = table.inputs[rows], table.y[rows], table.classes
        self.effort, self.seed = effort, seed % 2**32

    @functools.cached_property
    def estimator(self) -> Any:
        """That of the method ``auto``, fitted."""
        from torch_bayes.integrations.sklearn import BayesianClassifier, BayesianRegressor

        kind = BayesianClassifier if self.has_classes else BayesianRegressor
        y = [self.classes[code] for code in self.y] if self.has_classes else self.y.numpy()
        return kind(effort=self.effort, random_state=self.seed).fit(self.inputs.frame(), y)

    @abc.abstractmethod
    def trial(self, method: str, inputs: Inputs, y: Tensor) -> Trial: ...

    @abc.abstractmethod
    def answer(self, method: str, inputs: Inputs) -> Tensor:
        """Shaped (row, number)."""

    @staticmethod
    @abc.abstractmethod
    def estimators_answer(estimator: Any, inputs: Inputs) -> Tensor: ...

    @staticmethod
    @abc.abstractmethod
    def columns(answers: Tensor, classes: list[str], mark: str) -> dict[str, list[str]]:
        """The answers as a file's cells, with that decimal mark."""

    @staticmethod
    @abc.abstractmethod
    def plot(answers: dict[str, Tensor], y: Tensor, target: str) -> Any:
        """Of each method's answers for every split's test rows, in turn."""
