"""A runaway template is stopped, and a long chat is not."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime_cpu import InputError
from runtime_cpu.text import limits
from runtime_cpu.text.vocabulary import Vocabulary

BIG = "{% set big = 'x' * 100000 %}"


def render(source, messages=()):
    return Vocabulary("", chat_template=source).render(messages)


def repeated(start, step):
    return "{% set n = namespace(v=" + start + ") %}{% for i in range(999) %}{% set n.v = " + step + " %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(100000) %}" * 3 + "{% endfor %}" * 3,
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set all = range(100000) | list %}{{ all | select('in', all) | list }}",
    ],
)
def test_time_is_bounded_on_any_thread(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match=r"template failed: it ran for more than"):
        pool.submit(render, source).result()


@pytest.mark.parametrize(
    "source",
    [
        *(repeated("'x'", step) for step in ("n.v ~ n.v", "n.v + n.v", "[n.v, n.v]", "{1: n.v, 2: n.v}")),
        *(repeated("'x'", step) for step in ("dict(a=n.v, b=n.v)", "n.v | replace('x', 'xxxx')", "n.v.join('xxx')")),
        repeated("[1]", "n.v + n.v"),
        repeated("3", "n.v * n.v"),
        BIG + repeated("none", "namespace(a=n.v, b=big[i:])"),
        BIG + "{% for _ in range(100000) %}{{ big }}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{" + "(" * 5000 + "1" + ")" * 5000 + "}}",
        "x" * 200_001,
        *(
            BIG + "{{ " + expression + " }}"
            for expression in (
                "'x' * 10 ** 9",
                "10 ** 9 * [0]",
                "9 ** (9 ** 9)",
                "'x' | center(1000000000)",
                "'x'.ljust(10 ** 9)",
                "'\t'.expandtabs(10 ** 9)",
                "'%1000000000s' % 'x'",
                "'%*s' | format(10 ** 9, 'x')",
                "'%(a)s' * 9999 % {'a': big}",
                "'{:{}{}}'.format('x', 10000, '00000')",
                "('{0}' * 9999).format(big)",
                "'{a:1000000000}'.format_map({'a': 1})",
                "big | replace(new=big, old='x')",
                "big.replace('', big)",
                "big.translate({120: big})",
                "range(9999) | join(big)",
                "big.join(range(9999) | map('string'))",
                "('\n' * 9999) | indent(big, blank=true)",
                "[[1]] | tojson(indent=10 ** 9)",
                "range(9999) | list | tojson(separators=(big, big))",
                "[1] | batch(10 ** 9, 0) | list",
                "[1] | slice(10 ** 9) | list",
                "big | wordwrap(1)",
                "('猫,' * 1000000).split(',')",
                "('猫' * 2000000) | list",
                "1 | round(10 ** 9, 'ceil')",
                "(1).to_bytes(10 ** 9)",
                "lipsum(10 ** 9)",
            )
        ),
    ],
    ids=lambda source: source[-60:],
)
def test_memory_is_bounded(source):
    render("warm up")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="chat template failed"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_long_chat_is_within_the_limits():
    source = "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim + '\n' }}{% endfor %}"
    messages = [{"role": "user", "content": "a" * 5000}] * 2000
    assert render(source, messages) == ("<user>" + "a" * 5000 + "\n") * 2000
