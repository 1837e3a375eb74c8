"""Usage: on_cables.py COMMAND...

Runs a rank on a host of switch.sh with the variables that `pytorch-mpi run` gives it for cables.
"""

import os
import sys

from pytorch_mpi.agent import interfaces
from pytorch_mpi.cluster import protocol
from pytorch_mpi.planning import routes

found = interfaces.find()
cables = [each for each in found if each.name.startswith("cable")]
wanted = [each.address for each in cables]
# Between two hosts, any cable is a network that reaches all.
own = cables[0]
if os.environ["HOSTS"] != "2":
    (own,) = (each for each in found if each.name == "lan")
    wanted.append(protocol.RELAYED)
del os.environ[routes.TCP_INTERFACES]
os.environ.update(routes.for_mpi(own, found, [], wanted, os.environ))
del os.environ["UCX_NET_DEVICES"]  # These hosts share one /sys, in which UCX would not find them.
os.execvp(sys.argv[1], sys.argv[1:])
