"""DDP and FSDP2 on two ranks, over the loopback interface."""

import socket
import sys

from processes import ROOT, run_python


def test_gradients_equal_those_of_one_process():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    output = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *(
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            "tests/support/distributed_worker.py",
        ),
        PYTHONPATH=str(ROOT),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS="1",
    )
    expected = [f"with_{kind} agrees on rank {rank}" for kind in ("ddp", "fsdp") for rank in (0, 1)]
    assert sorted(output.splitlines()) == expected
