"""Short chat templates in each family's format, with the demands that the real ones make."""

import re
from functools import cache

from nvfp4_rl.data.chat import Chat, byte_tokenizer


def deepseek(text):
    """Spell tags such as `<|tool sep|>` with DeepSeek's characters."""
    return re.sub(r"<\|([\w ]+)\|>", lambda tag: "<\uff5c" + tag[1].replace(" ", "\u2581") + "\uff5c>", text)


def _turns(call, result="<result>{{ m.content }}</result>", calls="EACH", tools="{{ tools | tojson if tools }}"):
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        tools + "{% for m in messages if m.role != 'developer' %}<|start|>{{ m.role }}:"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content or '' }}{% endif %}"
        "{% if m.tool_calls %}" + calls.replace("EACH", each) + "{% endif %}<|end|>\n{% endfor %}<|start|>assistant:"
    )


def _refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


_QWEN = _turns('<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>')
_DEEPSEEK_CALLS = deepseek("<|tool calls begin|>EACH<|tool calls end|>")
_DEEPSEEK_V3_CALL = deepseek(
    "<|tool call begin|>{{ c.type + '<|tool sep|>' + f.name }}\n```json\n{{ f.arguments + '\n```' }}<|tool call end|>"
)
TEMPLATES = {
    "qwen": _QWEN,
    "hermes": {"default": _turns("", "{{ m.content }}", tools=""), "tool_use": _QWEN},
    "qwen coder": _turns(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "glm": (
        "{{ tools | tojson if tools }}{% for m in messages if m.role != 'developer' %}"
        "{% if m.role == 'tool' %}{{ '<|observation|>' if loop.previtem.role != 'tool' }}"
        "<result>{{ m.content }}</result>"
        "{% else %}{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[m.role] + m.content }}"
        "{% endif %}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}\n"
        "{% for key, value in c.function.arguments.items() %}<arg_key>{{ key }}</arg_key>\n"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n{% endfor %}</tool_call>"
        "{% endfor %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    ),
    "mistral": (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + _refusing("(m.role == 'user') != (loop.index is odd)")
        + "{% endfor %}"
        + _refusing("messages[1:] | selectattr('role', 'eq', 'system') | list")
        + _turns(
            _refusing("c.id | length != 9") + "{{ dict(f, id=c.id) | tojson }}{{ ', ' if not loop.last }}",
            _refusing("m.tool_call_id | length != 9") + "{{ m.tool_call_id }}={{ m.content }}",
            "[TOOL_CALLS] [EACH]",
        )
    ),
    "deepseek v3": _turns(
        _DEEPSEEK_V3_CALL, calls="{% if m.content is none %}" + _DEEPSEEK_CALLS + "{% endif %}", tools=""
    ),
    "deepseek r1": _turns(_DEEPSEEK_V3_CALL, calls=_DEEPSEEK_CALLS, tools=""),
    "deepseek v3.1": _turns(
        deepseek("<|tool call begin|>{{ f.name + '<|tool sep|>' + f.arguments }}<|tool call end|>"),
        calls=_DEEPSEEK_CALLS,
        tools="",
    ),
    "kimi": _turns(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
        "{{ m.name }} answers {{ m.tool_call_id }}={{ m.content }}",
        "<|tool_calls_section_begin|>EACH<|tool_calls_section_end|>",
    ),
    "llama": _turns(
        _refusing("not loop.first") + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    ),
    "harmony": (
        "{{ tools | tojson if tools }}{% set last = namespace() %}{% for m in messages if m.role != 'developer' %}"
        "{% if m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|message|>{{ m.content }}<|end|>"
        "{% elif m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
        + _refusing("m.content and m.thinking")
        + "{% if m.content %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
        "{% else %}{% set is_last = loop.last and not add_generation_prompt %}"
        "{% if is_last and m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "{% endif %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "granite": _turns("", tools="{% if tools %}Use <|tool_call|>. {{ tools | tojson }}{% endif %}"),
    "unknown": _turns("{{ f.name }}({{ f.arguments | tojson }})"),
}
FAMILIES = [family for family in TEMPLATES if family not in ("unknown", "harmony")]  # that has its own tests


@cache
def chat_of(family):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES[family]
    tokenizer.add_tokens(sorted(set(re.findall("<[|\uff5c][^<>]+>|</?tool_call>", str(TEMPLATES[family])))))
    own_ends = {"glm": ["<|end|>", "<|user|>", "<|observation|>"], "harmony": ["<|call|>", "<|return|>"]}
    ends = own_ends.get(family, ["<|end|>"])
    return Chat(tokenizer, frozenset(tokenizer.convert_tokens_to_ids(ends)))


def tools_with(properties, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties, **more}}}]


TOOLS = tools_with({"text": {"type": "string"}, "times": {"type": "integer"}, "more": {"type": "array"}})
