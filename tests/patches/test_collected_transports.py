import pytest

from tests import forked

PROGRAM = """
import asyncio, gc, socket, sys
from nvfp4_rl.envs.workers.sharing import SharedLoop

class Client:
    def __del__(self):
        closing_later.append(self.transport)

async def main():
    loop, client, (own, peer) = asyncio.get_running_loop(), Client(), socket.socketpair()
    number, client.cycle = own.fileno(), client
    client.transport, _ = await loop.create_connection(asyncio.Protocol, sock=own)
    client.transport.pause_reading()
    del client, own
    await asyncio.sleep(0)
    gc.collect()
    other = socket.socket()
    assert other.fileno() == number
    loop.add_reader(other, int)
    closing_later[0].close()
    closing_later[0].abort()
    print("still watched:", loop.remove_reader(number))

closing_later = []
asyncio.run(main(), loop_factory=SharedLoop if sys.argv[1] == "ours" else None)
"""


@pytest.mark.parametrize(("loop", "is_watched"), [("ours", True), ("stock", False)])
def test_closing_a_collected_connection_leaves_the_next_one_alone(loop, is_watched):
    assert f"still watched: {is_watched}" in forked.python("-c", PROGRAM, loop).stdout
