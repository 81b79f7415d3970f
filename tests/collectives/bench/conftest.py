import pytest


@pytest.fixture(autouse=True, scope="module")
def mpi_yields_its_core():
    """Other tests run beside these jobs, and a spinning MPI then takes a time slice for a call."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")
        yield
