"""Small files that would take a parser minutes or gigabytes are refused before it starts."""

import tracemalloc

import pytest

from fastrl import FastRLError
from fastrl._cli.train_flags import read_settings_file

LONG = "x" * 50_000
ALIASES = ", ".join(["*a"] * 10_000)
TOO_MUCH_TEXT, TOO_DEEP = "more than 2,000,000 characters", "nested more than 16"
FILES = [
    ("c.yml", f"env: &a {LONG}\nnet_arch: [{ALIASES}]", TOO_MUCH_TEXT),
    ("c.yml", f"env: &a {{{LONG[:999]}: 1}}\nnet_arch: [{ALIASES}]", TOO_MUCH_TEXT),
    ("c.yml", f"env: &a !!python/name:{LONG} ''\nnet_arch: [{ALIASES}]", TOO_MUCH_TEXT),
    ("c.yml", f"%TAG !t! {LONG}\n---\nenv: [{'!t!a 1, ' * 10_000}]", TOO_MUCH_TEXT),
    ("c.yml", f"gamma: {'1' * 100_000}x", "gamma must be"),
    ("c.yml", f"{'k' * 999}: 1\n? {LONG}\n: 2", "unknown or unsupported"),
    ("c.toml", f"env_kwargs = {{{'a.' * 50_000}a = 1}}", TOO_DEEP),
    ("c.toml", f"env_kwargs = [{{b = 1, {'a . ' * 50_000}a = 1}}]", TOO_DEEP),
    ("c.toml", "env_kwargs = {" + '"\\"".\'#\'.' * 20_000 + "a = 1}", TOO_DEEP),
    ("c.toml", f"[[{'a.' * 50_000}a]]", TOO_DEEP),
    ("c.toml", f"seed = 0x{'f' * 50_000}", "hundreds of digits"),
    ("c.json", f'{{"env_kwargs": "a={"[" * 100}{"]" * 100}"}}', "env_kwargs must be"),
]


@pytest.mark.parametrize(("name", "content", "message"), FILES, ids=range(len(FILES)))
def test_a_refusal_is_short_and_takes_little_memory(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    tracemalloc.start()
    try:
        with pytest.raises(FastRLError, match=message) as caught:
            read_settings_file(tmp_path / name, {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30e6 and len(str(caught.value)) < 1500


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_strings_and_comments_are_not_keys(quote, tmp_path):
    dotted = "a." * 40 + "a"
    text = f"# {dotted}\nenv_kwargs = {{b.c = {quote}{dotted}{quote}, d = [{'1.5, ' * 40}]}}"
    (tmp_path / "c.toml").write_text(text)
    expected = {"b": {"c": dotted}, "d": [1.5] * 40}
    assert read_settings_file(tmp_path / "c.toml", {}) == {"env_kwargs": expected}
