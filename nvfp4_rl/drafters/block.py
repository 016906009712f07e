"""The block drafter in a sampler. One pass through its few layers gives the logits of all drafts.

A block's own keys and values go to the slots after the context, where `absorb` later puts those of the real tokens.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nvfp4_rl.backends.operands import Sequences, Softmax
from nvfp4_rl.drafters.block_network import BlockNetwork
from nvfp4_rl.drafters.block_weights import DrafterWeights, by_name
from nvfp4_rl.drafters.interface import Anchors, Drafter, Pass, slots_at
from nvfp4_rl.families.block_drafter import DrafterSpec
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.model.language_model import LanguageModel


class BlockDrafter(Drafter):
    """Its weights are 0 until `load` gives it some, and are lost when the sampler releases its memory."""

    def __init__(self, spec: DrafterSpec, policy: LanguageModel) -> None:
        super().__init__()
        self.spec = spec
        self.taps = spec.taps
        self.states = spec.states
        self.reach = spec.block_size - 1
        self.most_drafts = spec.most_drafts
        self._policy: Callable[[], LanguageModel] = lambda: policy  # no submodule: its weights are not the drafter's
        blueprint = policy.blueprint
        self._backend = blueprint.backend
        values, tokens = DrafterWeights.blank(spec, blueprint.device)
        self.values = torch.nn.Buffer(values)
        self.tokens = torch.nn.Buffer(tokens)
        keys_and_values = sum(state.parts * state.heads * state.size for state in spec.states)
        self.context_projection = torch.nn.Buffer(values.new_zeros(keys_and_values, spec.hidden_size))
        self._steps = torch.arange(spec.block_size, dtype=torch.int32, device=blueprint.device)

    def network(self) -> BlockNetwork:
        """It is not kept, since a sampler may move the buffer that it has views of."""
        max_positions = self._policy().blueprint.spec.max_positions
        return BlockNetwork(self.spec, self._backend, max_positions, by_name(self.spec, self.values))

    def load(self, weights: DrafterWeights) -> None:
        self.values.copy_(weights.values)
        self.tokens.copy_(weights.tokens)
        self.context_projection.copy_(self.network().context_projection())

    def absorb(self, done: Pass, states: Sequence[Tensor]) -> None:
        batch, network = done.batch, self.network()
        assert batch.slots is not None
        context = network.context(batch.tapped(self.taps), self.context_projection)
        for layer, (keys, values) in enumerate(states):
            rotary = network.rotary(layer)
            self._backend.split_heads_into(context[layer], batch.positions, rotary, keys, values, batch.slots)

    def propose(self, anchors: Anchors, count: int, states: Sequence[Tensor]) -> Tensor:
        """Each draft is drawn with the noise of the policy's own draw, so that like logits give the same token."""
        logits = self.logits(anchors, count, states)
        temperatures = self._policy().logit_temperature(anchors.temperatures)
        positions = self._steps[:count, None] + anchors.positions
        if not self.spec.markov_rank:
            together = temperatures.repeat(count), anchors.seeds.repeat(count), positions.flatten()
            return self._backend.sample(self._as_policys(logits.flatten(0, 1)), *together).view(count, -1).T
        network, drafts = self.network(), [anchors.tokens]
        for place in range(count):
            biased = self._as_policys(network.after(drafts[-1], logits[place]))
            drafts.append(self._backend.sample(biased, temperatures, anchors.seeds, positions[place]))
        return torch.stack(drafts[1:], 1)

    def logits(self, anchors: Anchors, count: int, states: Sequence[Tensor]) -> Tensor:
        """Return `[count, B, draft vocabulary]`, without the Markov head's bias."""
        spec, network, policy = self.spec, self.network(), self._policy()
        positions = anchors.positions[:, None] + self._steps
        slots = slots_at(anchors.pages, positions).flatten()
        visible = {window: self._visible(anchors, window) for window in dict.fromkeys(spec.windows)}

        def attend(layer: int, qkv: Tensor) -> Tensor:
            keys, values = states[layer]
            q = self._backend.split_heads_into(qkv, positions.flatten(), network.rotary(layer), keys, values, slots)
            return self._attention(q, keys, values, visible[spec.windows[layer]])

        hidden = network.blocks(anchors.tokens, policy.embedding.word_embeddings.weight, attend)
        by_place = hidden[:, :count].transpose(0, 1).flatten(0, 1).contiguous()
        return network.logits(by_place, policy.shared_or_own_head()).unflatten(0, (count, -1))

    def _visible(self, anchors: Anchors, window: int | None) -> Sequences:
        """Return the keys that a layer sees. A window begins with the page that its first token is in."""
        block = self.spec.block_size
        pages, lengths = anchors.pages, anchors.positions + block
        if window:
            skipped = (anchors.positions - window).clamp_(min=0) // PAGE
            places = skipped[:, None] + torch.arange((window + block) // PAGE + 2, device=pages.device)
            pages = pages.gather(1, places.clamp_(max=pages.shape[1] - 1))
            lengths = torch.sub(lengths, skipped, alpha=PAGE)
        queries = block if window and self.spec.windows_are_causal else 1
        starts = torch.arange(0, queries * len(pages) + 1, queries, dtype=torch.int32, device=pages.device)
        return Sequences(starts, lengths, [queries] * len(pages), pages=pages)

    def _attention(self, q: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
        """Attention is causal. So for a block to see all of itself, its rows pose as the heads of its last token."""
        heads, block = self.spec.attention, self.spec.block_size
        softmax = Softmax(heads.scale)
        if sequences.most_queries == block:
            return self._backend.attention(q, keys, values, sequences, softmax).flatten(1)
        blocks = len(q) // block
        by_kv_head = q.reshape(blocks, block, heads.kv_heads, -1).transpose(1, 2)
        # Always a copy. In a graph, attention would else fetch all keys but the last before they are written.
        as_heads = by_kv_head.clone(memory_format=torch.contiguous_format)
        out = self._backend.attention(as_heads.view(blocks, -1, heads.head_size), keys, values, sequences, softmax)
        return out.reshape(as_heads.shape).transpose(1, 2).reshape(len(q), -1)

    def _as_policys(self, logits: Tensor) -> Tensor:
        """The noise goes by the policy's numbers for the tokens."""
        if not self.spec.has_own_head:
            return logits
        return logits.new_full((len(logits), self.spec.vocabulary), -torch.inf).index_copy_(1, self.tokens, logits)
