import pytest
import torch

from nvfp4_rl.engine.releasable import ReleasableMemory, _checked


@pytest.mark.gpu
def test_released_memory_is_free_and_graphs_survive():
    x, y = torch.empty(1 << 28, device="cuda"), torch.empty(3, 5, device="cuda", dtype=torch.bfloat16)
    memory = ReleasableMemory([x, y])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y.copy_(x[-15:].view(3, 5))
    memory.release()
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):  # nothing is mapped there any more
        _checked(memory._driver.cuMemRetainAllocationHandle(x.data_ptr()))
    memory.restore()
    x.fill_(2.0)
    graph.replay()
    assert y.tolist() == [[2.0] * 5] * 3
    memory.release()
