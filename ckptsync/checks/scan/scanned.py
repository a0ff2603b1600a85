"""What was found in one tensor, and what a checkpoint's optimizer state shows as a whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ckptsync.checks.scan.floats import FLOATS, Found
from ckptsync.formats.roles import MODEL_ROLES, TensorRole, is_second_moment
from ckptsync.model.signs.state import BLANK_MOMENTS, MISFITS, STATE_SIZE
from ckptsync.model.summary import Kind, Row, Values

WORDS = {"nan": "NaN", "inf": "infinity"}
_LARGEST_MOMENT = 1e20
"""Healthy runs stay below 1e8. Such a moment stops its weight's training for good."""


class ScannedTensor(NamedTuple):
    """A tensor, or one shard's piece of it."""

    file: str
    name: str
    role: TensorRole
    dtype: str
    shape: tuple[int, ...]
    found: Found
    values: Values
    may_be_data: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def telling(self) -> bool:
        """It can show whether the model is all zeros. Counters, masks and lone scalars cannot."""
        return self.dtype in FLOATS and self.elements > 1 and self.found != "mask"

    @property
    def damage(self) -> str | None:
        if self.found == "nan" or (self.found == "inf" and self.role is not TensorRole.BOUND):
            return storable(f"tensor {self.name or '(unnamed)'} in {self.file} holds {WORDS[self.found]}")
        return None

    @property
    def row(self) -> Row:
        kind: Kind = "other"
        if self.telling and self.role in (TensorRole.WEIGHT, TensorRole.AVERAGE):
            kind = "matrix" if sum(count > 1 for count in self.shape) > 1 else "vector"
        values = self.values._replace(samples="") if kind == "other" else self.values
        return Row.of(
            storable(self.name), kind, storable(self.dtype), self.shape, values, self.role is TensorRole.AVERAGE
        )


def broken_moments(tensors: Sequence[ScannedTensor], optimizer_step: float) -> str | None:
    """What is wrong with the second moments, which no optimizer leaves negative, enormous or all zeros."""
    moments = _second_moments(tensors)
    for moment in moments:
        if moment.values.has_negatives or moment.values.peak > _LARGEST_MOMENT:
            what = "negative values" if moment.values.has_negatives else f"a value of {moment.values.peak:.3g}"
            return storable(f"the second moment {moment.name} in {moment.file} holds {what}")
    counters = (t for t in tensors if t.role is TensorRole.OPTIMIZER and t.name.endswith(".step") and t.values.peak)
    if moments and all(moment.found == "zero" for moment in moments) and (optimizer_step or any(counters)):
        return storable(f"all second moments in {moments[0].file} are zero")
    return None


def figures_of_moments(tensors: Sequence[ScannedTensor]) -> dict[str, float]:
    """Sharded and flattened optimizers fit no weight either, so these mean something only when they change."""
    size = {STATE_SIZE: sum(t.elements for t in tensors if t.role is TensorRole.OPTIMIZER and t.elements > 1)}
    if not (moments := _second_moments(tensors)):
        return {**size}
    shapes = {tensor.shape for tensor in tensors if tensor.role in MODEL_ROLES}
    blank = sum(moment.elements for moment in moments if moment.found == "zero")
    return size | {
        MISFITS: sum(moment.shape not in shapes for moment in moments),
        BLANK_MOMENTS: round(blank / sum(moment.elements for moment in moments), 3),
    }


def _second_moments(tensors: Sequence[ScannedTensor]) -> list[ScannedTensor]:
    return [t for t in tensors if t.role is TensorRole.OPTIMIZER and t.elements and is_second_moment(t.name, t.dtype)]


def storable(text: str) -> str:
    """A name inside a file may hold control characters or half of a surrogate pair."""
    text = text[:1000]
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
