"""The recipe's `endpoint` section."""

from typing import Annotated

from pydantic import Field

from nvfp4_rl.config.fields import Count, Positive, Section


class Endpoint(Section):
    host: str = "127.0.0.1"
    """The address that [the endpoint](agents.md) listens on. `0.0.0.0` opens it to other machines, without TLS."""
    port: Annotated[Count, Field(le=65535)] = 0
    """The port of a node's first sampler. The others take the ports after it. With 0, each takes a free one."""
    public_host: str | None = None
    """The host name to put in `episode.base_url`, if agents reach this machine under another name."""
    max_request_mib: Positive = 32
    """Larger requests are refused."""
    max_replies: Positive = 1000
    """For each episode. Later requests are refused, and the episode counts as truncated."""
    ignore_constraints: bool = False
    """Let the policy reply freely to a request that requires a tool call or a JSON schema, in place of refusing it."""
