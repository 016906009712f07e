"""Process groups, and what ranks do together. Importing this imports Megatron without its warnings."""

import logging
import warnings

# Megatron warns about every optional package that is missing, and this model needs none of them.
for logger in ("megatron", "torch.utils.cpp_extension"):
    logging.getLogger(logger).setLevel(logging.ERROR)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt
    import megatron.core.models.mimo  # the optimizer would import it later
    import megatron.core.optimizer
    import megatron.core.pipeline_parallel  # noqa: F401
# These concern the way in which Megatron calls PyTorch.
warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint")
warnings.filterwarnings("ignore", message="TypedStorage is deprecated")
warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")
