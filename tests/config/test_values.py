import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_lab.config.values import parse_pairs, parse_value
from sb3_lab.errors import UserError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
data = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(-1e300, 1e300) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=8,
)
WORDS = ["dict(", "int(", "(", ")", "[", "]", "{", "}", ",", ":", "=", "**", "*", "/", "//", "-", ".", "'", " ", "\n"]
WORDS += ["a", "nn.ReLU", "0", "9", "0.5", "1e308", "1j", "None", "lambda", " for ", "...", "b'x'", "f'{a}'", "\0"]


def is_plain(value):
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return (
        all(map(is_plain, value))
        if isinstance(value, list | tuple)
        else type(value) in (type(None), bool, int, float, str)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-4", 0.0001),
        ("1E5", 100_000.0),
        ("100_000", 100_000),
        ("007", 7),
        (" -3 ", -3),
        ("2**16", 65_536),
        ("int(1e5)", 100_000),
        ("1 - 1/4", 0.75),
        ("False", False),
        ("false", False),
        ("no", False),
        ("None", None),
        ("greedy", "greedy"),
        ("'no'", "no"),
        ("8x8", "8x8"),
        ("lin_1e-3", "lin_1e-3"),
        ("ornstein-uhlenbeck", "ornstein-uhlenbeck"),
        ("logs/dqn/Labyrinth-v0_1", "logs/dqn/Labyrinth-v0_1"),
        ("(1, 'episode')", (1, "episode")),
        ("{'norm_obs': True}", {"norm_obs": True}),
        ("dict(net_arch=dict(pi=[8]),\n activation_fn=nn.ReLU)", {"net_arch": {"pi": [8]}, "activation_fn": "nn.ReLU"}),
    ],
)
def test_a_value_is_read_as_a_person_means_it(text, expected):
    value = parse_value(text)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "code",
    [
        "open({path!r}, 'w')",
        "__import__('pathlib').Path({path!r}).touch()",
        "dict(a=[open({path!r}, 'w') for _ in [0]])",
        "dict(**dict(a=open({path!r}, 'w').name))",
        "(lambda: open({path!r}, 'w'))()",
    ],
)
def test_code_is_refused_and_not_run(code, tmp_path):
    with pytest.raises(UserError, match="no code is run"):
        parse_value(code.format(path=str(tmp_path / "marker")))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["9**9**9", "[0] * 10**9", "[" * 30 + "]" * 30, "[" * 5000, "[" + "1," * 9000 + "]"])
def test_a_value_that_would_exhaust_the_machine_is_refused(text):
    with pytest.raises(UserError):
        parse_value(text)


@seeded
@given(data)
def test_whatever_python_prints_is_read_back(value):
    assert repr(parse_value(repr(value))) == repr(value)


@seeded
@given(st.text(max_size=20) | st.lists(st.sampled_from(WORDS), max_size=10).map("".join))
def test_any_text_gives_plain_data_or_a_one_line_error(text):
    try:
        assert is_plain(parse_value(text))
    except UserError as error:
        assert "\n" not in str(error)


def test_pairs_split_at_the_first_colon():
    assert parse_pairs(["a:{'b': 1}", "c:C:/runs"]) == {"a": {"b": 1}, "c": "C:/runs"}


@pytest.mark.parametrize(
    ("pairs", "cause"), [(["gamma=0.9"], "key:value"), (["gamma:"], "key:value"), (["a:1", "a:2"], "given twice")]
)
def test_malformed_pairs_are_refused(pairs, cause):
    with pytest.raises(UserError, match=cause):
        parse_pairs(pairs)
