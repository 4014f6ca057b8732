import pytest
from backends import Backend


@pytest.fixture
def plant(monkeypatch):
    """Makes a C++ kernel call `fault(*tensors)` after its work."""

    def install(fault, name="blur"):
        planners = Backend("cpp").kernels.planners
        plan = planners[name]

        def planner(problem):
            kernel = plan(problem)
            return lambda *tensors: (kernel(*tensors), fault(*tensors))[0]

        monkeypatch.setitem(planners, name, planner)

    return install
