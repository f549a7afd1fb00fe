"""A rewritten template renders as the original does in transformers, however an engine treats whitespace."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Environment

from runtime_cpu.text.vocabulary import Vocabulary
from targets.templates import portable_template
from tests import tiny

DATA = st.text(" \t\n\ra{}%\"'\\é\u00a0", max_size=5).filter(lambda text: not {"{{", "{%"} & pairs(text + "%"))
SIGNS = st.sampled_from(["", "-", "+"])


def pairs(text):
    return {text[at : at + 2] for at in range(len(text))}


@st.composite
def constructs(draw):
    def tag(text):
        return f"{{%{draw(SIGNS)} {text} {draw(SIGNS)}%}}"

    return draw(
        st.sampled_from(
            [
                tag("for x in [1, 2]") + draw(DATA) + "{{ x }}" + draw(DATA) + tag("endfor"),
                tag("set y") + draw(DATA) + tag("endset") + "{{- y -}}",
                "{% raw %}" + draw(DATA) + "{{ x }}" + draw(DATA) + "{% endraw %}",
                f"{{#{draw(SIGNS)} note {draw(SIGNS)}#}}",
                r"{{ '\u00e9\x41é\\u\n' ~ {'a': {'b': 1}}.a.b }}",
            ]
        )
    )


def rewrite(template, **special_tokens):
    return portable_template(Vocabulary("", (), template, special_tokens))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(DATA, constructs(), DATA).map("".join), min_size=1, max_size=3).map("|".join))
def test_rendering_is_the_same_with_and_without_trimming(template):
    expected = Environment(trim_blocks=True, lstrip_blocks=True).from_string(template).render()
    for trim in (False, True):
        assert Environment(trim_blocks=trim, lstrip_blocks=trim).from_string(rewrite(template)).render() == expected


@pytest.mark.parametrize("template", [tiny.TEMPLATE, "{%- if tools %}\n  {{- 'a\\n' }}\n{%- endif %}\n", "{{ 'open }}"])
def test_template_that_needs_no_change_is_kept(template):
    assert rewrite(template, bos_token="<s>", pad_token="<pad>") == template


def test_variables_default_to_transformers_values():
    rewritten = Environment().from_string(rewrite("{{ pad_token }}{{ tools is none }}", pad_token='<"\\>'))
    assert rewritten.render() == '<"\\>True'
    assert rewritten.render(pad_token="mine", tools=[]) == "mineFalse"
