"""Run-time fixes to asyncio, PyTorch, Megatron-Core 0.21 and Transformer Engine 2.21, one file for each gap.

Nothing is applied at import. `tests/patches/` shows that each gap is still there, so a test fails when
an upgrade makes a patch unnecessary.
"""
