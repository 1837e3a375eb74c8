"""The names that Open MPI 4 and 5 have for the same parts of their runtimes."""

from typing import NamedTuple


class Dialect(NamedTuple):
    runtime: str
    daemon: str
    # A setting is given after this flag, or in a variable with this prefix.
    flag: str
    variable_prefix: str
    # The setting that lists the daemons' interfaces, and the component that starts daemons.
    interfaces: str
    remote_shell: str


OPEN_MPI_4 = Dialect("orte", "orted", "--mca", "OMPI_MCA_", "oob_tcp_if_include", "plm_rsh")
OPEN_MPI_5 = Dialect("prte", "prted", "--prtemca", "PRTE_MCA_", "prte_if_include", "plm_ssh")
