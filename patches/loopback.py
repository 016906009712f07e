"""PyTorch's store listens on every interface, whatever address it is given. Gloo and NCCL take a public one.

None of them asks who connects, so a job on one machine keeps all three to loopback.
"""

import os
import socket

from torch.distributed import TCPStore

ADDRESS = "127.0.0.1"


def apply() -> None:
    """Call before making process groups. A site's own values are meant for jobs on several nodes."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def serve_store(port: int = 0) -> TCPStore:
    """While the result lives, PyTorch's rendezvous in this process shares its server, and opens none for that port."""
    listener = socket.create_server((ADDRESS, port))
    port = listener.getsockname()[1]
    return TCPStore(
        ADDRESS, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
