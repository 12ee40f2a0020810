"""`dn.compute`: the values of several expressions at once."""

from typing import Any

from dosna_like._dataset.expression import Expression
from dosna_like._execute.resolving import values_of


def compute(*arrays: Any) -> tuple[Any, ...]:
    """Return the values of each expression, on every rank. Anything else is returned as it is. Collective.

    Filters and maps that they share are computed once. Results of one shape take one pass, and so do the
    reductions of one array along the same axes.

    Example:
        low, high, mean = dn.compute(e.lazy.min(), e.lazy.max(), e.lazy.mean())
    """
    expressions = [each for each in arrays if isinstance(each, Expression)]
    if not expressions:
        return arrays
    owner = next((each for each in expressions if each._pool is not None), expressions[0])
    with owner._reducing("compute", *expressions) as job:
        values = iter(values_of(job, [each._sources(job)[0] for each in expressions]))
    return tuple(next(values) if isinstance(each, Expression) else each for each in arrays)
