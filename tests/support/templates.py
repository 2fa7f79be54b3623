"""Small chat templates in each family's format, as strict as the real ones are.

Most have no generation prompt, so the scripted model goes on from the last message.
"""

# ruff: noqa: E501 - a sample is clearest on one line

HERMES = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}<|begin|>{{ m.role }}:
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}
{%- if enable_thinking is false and messages[-1].content.endswith("?") %}<think></think>{% endif %}"""

QWEN_XML = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}<|begin|>{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}{% endfor %}
{%- if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"""

LLAMA_3 = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}<|begin|>{{ m.role }}:
{%- if "tool_calls" in m %}
{%- if m.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif %}
{%- set call = m.tool_calls[0].function -%}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}{% endfor %}"""

_MISTRAL = """\
{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.content }}
{%- for id in m.tool_calls | map(attribute="id") | list + [m.tool_call_id] if id and id | length != 9 %}
{{ raise_exception("ids have nine characters") }}{% endfor %}
{%- if m.tool_calls %}CALLS{% endif %}{% endfor %}"""
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS", '[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}'
)
MISTRAL = _MISTRAL.replace(
    "CALLS",
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]"
    "{{ call.function.arguments | tojson }}{% endfor %}",
)

# Results are inside the model's turn, and only those straight after their calls are shown.
GEMMA_4 = """\
{% macro written(x) %}
{%- if x is string %}<|"|>{{ x }}<|"|>
{%- elif x is mapping %}{{ "{" }}{% for k, v in x | dictsort %}{{ "," * (not loop.first) }}{{ k }}:{{ written(v) }}{% endfor %}}
{%- elif x is sequence %}[{% for v in x %}{{ "," * (not loop.first) }}{{ written(v) }}{% endfor %}]
{%- else %}{{ x | tojson }}{% endif %}{% endmacro %}
{%- if enable_thinking %}<|think|>{% endif %}
{%- for tool in tools or [] %}<|tool>{{ written(tool.function) }}<tool|>{% endfor %}
{%- set state = namespace(open=false, text="") %}
{%- for m in messages %}
{%- if m.role != "tool" %}{% set state.open, state.text = "tool_calls" in m, m.content %}<|turn>{{ m.role }}:
{%- if m.reasoning %}<|channel>thought {{ m.reasoning }}<channel|>{% endif %}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{{ written(call.function.arguments) }}<tool_call|>{% endfor %}
{%- elif state.open %}<|tool_response>response:{{ m.name }}{{ written({"value": m.content}) }}<tool_response|>{% endif %}
{%- if state.text and (loop.last or loop.nextitem.role != "tool") %}{{ state.text }}<turn|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt and not state.open %}<|turn>model:{% if not enable_thinking %}<|channel>thought<channel|>{% endif %}{% endif %}"""

GEMMA_3 = """\
{% set system = messages[0].content ~ "|" if messages[0].role == "system" else "" %}
{% for m in messages[1 if system else 0:] %}
{%- if (m.role == "user") != (loop.index is odd) %}{{ raise_exception("roles must alternate") }}{% endif -%}
<{{ m.role }}>{{ system if loop.first }}{{ m.content }}{% endfor %}"""
