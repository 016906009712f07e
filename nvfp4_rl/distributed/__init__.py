"""Process groups, and what ranks do together. Importing this imports Megatron without its warnings."""

import logging
import warnings

# Megatron warns about every optional package that is missing, and this model needs none of them.
_disabled = logging.root.manager.disable
logging.disable(logging.WARNING)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt
    import megatron.core.models.mimo  # the optimizer would import it later
    import megatron.core.optimizer
    import megatron.core.pipeline_parallel  # noqa: F401
logging.disable(_disabled)
