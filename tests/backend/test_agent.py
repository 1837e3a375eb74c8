"""What the launcher needs of each Python. tests/launcher runs on only one."""

import threading
import time

import jobs

from pytorch_mpi.agent import probes
from pytorch_mpi.cluster.connection import Connection, close_all
from pytorch_mpi.cluster.records import Answer


def test_looking_for_a_message_never_blocks():
    connection, answers = Connection(None, probes.leave()), []

    def poll_as_the_supervision_does():
        while len(answers) < 1500:
            time.sleep(0.002)
            for message in list(iter(lambda: connection.receive(0), None)):
                if isinstance(message, Answer):
                    answers.append(message)
                    connection.send(probes.leave())

    poller = threading.Thread(target=poll_as_the_supervision_does, daemon=True)
    poller.start()
    poller.join(jobs.PATIENCE)
    count = len(answers)
    close_all([connection])
    assert count == 1500
