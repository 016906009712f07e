"""Each rank checks that the shares add up to PyTorch's Adam on the whole vector."""

import torch

from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.train.sharded_adam import ShardedAdam
from tests.helpers import assert_near

with start_world(Rendezvous.of_job(), Parallel(), "cpu") as world:
    torch.manual_seed(0)
    whole = torch.randn(300).bfloat16().float().requires_grad_()
    sharded = ShardedAdam(whole.detach(), world.pg_collection.dp, world.device)
    plain = torch.optim.Adam([whole], lr=0.3, betas=(0.9, 0.95))
    for scale in (1, 0, 8, torch.nan, 2):
        gradients = torch.zeros(world.size, len(sharded.gathered()))
        gradients[:, :300] = torch.randint(-9, 9, (world.size, 300)) * scale
        sharded.step(gradients[world.rank].bfloat16(), lr=0.3)
        if scale > 0:
            whole.grad = torch.nn.functional.normalize(gradients.sum(0)[:300], dim=0)
            plain.step()
        assert_near(sharded.gathered()[:300], whole, 3e-3)
