"""Taking a reply apart into its thought, its calls and the rest."""

from collections.abc import Iterator

from nvfp4_rl.data.tool_calls import Format, Written
from nvfp4_rl.envs.problem import Reply, Tools
from nvfp4_rl.envs.thoughts import Thoughts


def read_reply(said: str, opened_thought: str, call_format: Format | None, tools: Tools, earlier_calls: int) -> Reply:
    """A call within a thought is only being considered, and a thought's tag within a call is only text."""
    text = opened_thought + said
    scan = Thoughts(text)
    written = dict(_calls_outside_thoughts(text, scan, call_format, tools)) if call_format else {}
    thoughts = scan.all()
    cuts = [(each.start, each.end, "") for each in thoughts]
    cuts += [(start, each.end, each.unread) for start, each in written.items()]
    place, kept, calls = 0, [], []
    for start, end, left in sorted(cuts, key=lambda cut: (cut[0], -cut[1])):
        if start < place:  # within a thought that only its end tag shows
            continue
        kept += [text[place:start], left]
        calls += written[start].calls if start in written and written[start].end == end else []
        place = end
    content = "".join(kept) + text[place:]

    is_unclosed = scan.opening and scan.opening.start() < len(opened_thought)
    reply = Reply(text if is_unclosed else said)
    reply.reasoning = "\n\n".join(filter(None, (each.text.strip() for each in thoughts)))
    reply.content = content.strip() if calls else content.lstrip("\n") if thoughts else content
    if call_format:
        reply.tool_calls = call_format.numbered(calls, earlier_calls)
    return reply


def _calls_outside_thoughts(
    text: str, scan: Thoughts, call_format: Format, tools: Tools
) -> Iterator[tuple[int, Written]]:
    place = 0
    while opening := call_format.opening.search(text, place):
        scan.read_to(opening.start())
        if scan.opening:
            place = opening.start() + 1
            continue
        written = call_format.read(opening, tools)
        yield opening.start(), written
        scan.skip_to(place := written.end)
