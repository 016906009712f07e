"""The Megatron-Core model that trainer and sampler share."""

import logging
import warnings

# Megatron warns about every optional package that is missing, and this model needs none of them.
logging.getLogger("megatron").setLevel(logging.ERROR)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt
    import megatron.core.optimizer
    import megatron.core.pipeline_parallel  # noqa: F401
