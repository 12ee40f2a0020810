"""The conformance suite for backends. It needs pytest and Hypothesis, which the `test` extra brings.

    class TestMine(BackendSuite):
        backend = "mine"

Run it with plain `pytest`, and with `mpiexec -n 3 python -m mpi4py -m pytest`.
"""

from dosna_like.base.errors import require

require("hypothesis", "dosna_like.testing", "test")
_pytest = require("pytest", "dosna_like.testing", "test")
_pytest.register_assert_rewrite("dosna_like.testing._model", "dosna_like.testing._suite")

from dosna_like.testing._suite import BackendSuite  # noqa: E402 (after its asserts are registered)

__all__ = ["BackendSuite"]
