import torch


def assert_same_bits(actual, expected):
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype == torch.float8_e4m3fn:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    differing = (actual != expected).nonzero()
    if len(differing):
        first = tuple(differing[0].tolist())
        raise AssertionError(f"{len(differing)} differ, first at {first}: {actual[first]} != {expected[first]}")


def assert_near(actual, expected, tolerance=1e-2):
    """The default is a few BF16 roundings, relative to the whole tensor."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def randn(*shape, device, scale=1.0):
    return (torch.randn(*shape) * scale).bfloat16().to(device).requires_grad_()


def wide_copies(*tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def assert_same_function(outputs, inputs, expected_outputs, expected_inputs, tolerance=1e-2):
    """Compare outputs, and the gradients of a random projection of them."""
    upstream = [torch.randn(output.shape).to(output.dtype) for output in outputs]
    grads = torch.autograd.grad(outputs, inputs, [g.to(outputs[0].device) for g in upstream])
    expected_grads = torch.autograd.grad(expected_outputs, expected_inputs, [g.double() for g in upstream])
    for actual, expected in zip([*outputs, *grads], [*expected_outputs, *expected_grads], strict=True):
        assert_near(actual, expected, tolerance)
