import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boolang
from boolang.bytecode import boolc
from boolang.bytecode.program import bind
from boolang.common.terms import Judge

from .. import trees
from ..paths import GOLDEN

pytestmark = pytest.mark.filterwarnings("ignore::boolang.BoolangWarning")


def altered(source="a|b|c", **changes):
    return json.dumps(json.loads(boolang.compile(source).dumps()) | changes)


@pytest.mark.parametrize("name", ["v1", "v1-promptarray", "v2", "v2-bans", "v3-tuned"])
def test_stored_source_and_bytecode_still_agree(name):
    program = boolang.load(GOLDEN / f"{name}.bool")
    assert boolang.load(GOLDEN / f"{name}.boolc") == program


def test_stored_bytecode_keeps_its_meaning():
    program = boolang.load(GOLDEN / "v1.boolc")
    assert program.header.options == {"max_tokens": 40, "stop": ("\n\n",)}
    assert program.variants({"topic": "tea"})[-1] == "\\@system Be kind.\n\\@user Café & tea rudely"
    assert bind(program, {"topic": "tea"}).steps[-1].right_weight == 0.6


def test_stored_bans_keep_their_meaning():
    assert boolang.load(GOLDEN / "v2-bans.boolc").header.options == {
        "ban": ("sorry", "apolog*", "at the end of the day"),
        "ban_regex": (r"not \w+, but",),
        "backtrack": True,
    }


def test_stored_version_2_keeps_its_meaning():
    program = boolang.load(GOLDEN / "v2.boolc")
    assert program.header.models["small"] == "distilbert/distilgpt2"
    binding = bind(program, {"text": "tea"})
    assert binding.directives[1::2] == (("small", None, None), (None, 8, None), (None, 2, None))
    assert binding.directives[6].judge == Judge("mood", "POSITIVE")
    assert (binding.steps[0].right_weight, binding.steps[1].auto) == (0.25, True)


def test_the_current_version_is_always_written():
    assert json.loads(altered("a"))["version"] == boolc.VERSION


@given(trees.trees())
def test_round_trip(tree):
    program = boolang.compile(trees.source(tree))
    assert boolang.loads(program.dumps()) == boolang.loads(program.dumps().encode()) == program


@pytest.mark.parametrize(
    "data, message",
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (altered() + "x", "not JSON"),
        ("{}", "not boolang bytecode"),
        (altered(version=boolc.VERSION + 1), "newer"),
        (altered(version=True), "no valid version"),
        (altered(extra=1), "nothing else"),
        (altered(header={"trust-remote-code": True}), "unknown header key"),
        (altered(loads=[], combines=[]), "register 0"),
        (altered(loads=[[1], [], []]), "not text"),
        (altered(loads=[["a", {"role": "user"}], [], []]), "before its first role"),
        (altered(combines=[["or", 0, 1]]), "register 0"),
        (altered(combines=[["or", 1, 0], ["or", 1, 2]]), "register 0"),
        (altered(combines=[["or", 0, 1], ["or", 1, 2]]), "consumed"),
        (altered(combines=[["or", 0, 0], ["or", 0, 2]]), "consumed"),
        (altered(combines=[["xor", 0, 1], ["or", 0, 2]]), "not a combine"),
        (altered(combines=[["promptarray.or", 0, 1], ["or", 0, 2]]), "dialect"),
        (altered(combines=[["or", 0, 1, -1, 1], ["or", 0, 2]]), "not a weight"),
        (altered(combines=[["not", 0, 1, 2, 1], ["or", 0, 2]]), "none is allowed"),
        (altered(combines=[["mix", 1, 2], ["or", 0, 1]]), "mix"),
    ],
    ids=range(20),
)
def test_damaged_bytecode_is_refused(data, message):
    with pytest.raises(boolang.BytecodeError, match=message):
        boolang.loads(data)


JUDGE = {"judge": "j", "label": "L"}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"loads": [[{"model": "../m"}], [], []]}, "not text"),
        ({"loads": [[{"model": "m", "last": 1}], [], []]}, "not text"),
        ({"loads": [[{"last": 0}], [], []]}, "not text"),
        ({"loads": [[{"last": True}], [], []]}, "not text"),
        ({"loads": [[{"last": 10**400}], [], []]}, "not text"),
        ({"loads": [[{"last": {"role": "user"}}], [], []]}, "not text"),
        ({"loads": [[], [JUDGE | {"label": "\x1b"}], []]}, "not text"),
        ({"loads": [[{"last": 1}, {"last": 2}], [], []]}, "two directives"),
        ({"loads": [[JUDGE], [], []]}, "right side of &"),
        ({"loads": [[], [], [JUDGE]]}, "right side of &"),
        ({"loads": [[{"model": "j"}], [JUDGE], []]}, "both a model and a judge"),
        ({"combines": [["divide", 0, 1, 2, 1], ["or", 0, 2]]}, "none is allowed"),
        ({"combines": [["auto", 0, 1, 1, 2], ["or", 0, 2]]}, "none is allowed"),
        ({"combines": [["mix", 1, 2], ["divide", 0, 1]]}, "mix"),
        ({"combines": [["mix", 1, 2], ["auto", 0, 1]]}, "mix"),
        ({"header": {"dialect": "promptarray"}, "loads": [[{"last": 1}]], "combines": []}, "lacks"),
        ({"header": {"models": {"m": 1}}}, "not valid"),
    ],
)
def test_damaged_version_2_is_refused(changes, message):
    with pytest.raises(boolang.BytecodeError, match=message):
        boolang.loads(altered("a&b|c", version=2, **changes))


def test_the_limit_of_models_holds_for_bytecode():
    loads = [[{"model": f"m{index}"}] for index in range(9)]
    with pytest.raises(boolang.LimitError, match="limit of 8"):
        boolang.loads(altered("|" * 8, version=2, loads=loads))


def test_too_many_values_are_refused_unread(monkeypatch):
    monkeypatch.setattr(boolc, "MAX_BYTECODE_MARKS", 100_000)
    text = boolang.compile(boolang.escape('\\",[{' * 100_000)).dumps()
    assert boolang.loads(text).dumps() == text
    crowded = altered(loads=[["\\"] + [[]] * 50_000])
    monkeypatch.delattr("json.loads")
    for data in crowded, crowded.encode(), crowded.encode("utf-16"):
        with pytest.raises(boolang.LimitError, match="100,000"):
            boolang.loads(data)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "sparse.boolc", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(boolang.LimitError, match="1,792 MiB"):
        boolang.load(tmp_path / "sparse.boolc")


def test_limits_hold_for_bytecode(monkeypatch):
    with pytest.raises(boolang.LimitError, match="variants"):
        boolang.loads(altered(), max_variants=2)
    monkeypatch.setattr("boolang.common.limits.MAX_TEXT_BYTES", 2)
    with pytest.raises(boolang.LimitError, match="text"):
        boolang.loads((GOLDEN / "v1.boolc").read_bytes())


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 9)
    | st.floats()
    | st.sampled_from(["or", "mix", "auto", ""]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["param", "role", "last"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", ["v1.boolc", "v2.boolc", "v3-tuned.boolc"])
@given(data=st.data())
def test_any_damage_works_or_raises_our_error(name, data):
    document = holder = json.loads((GOLDEN / name).read_bytes())
    while True:
        key = data.draw(
            st.sampled_from(list(holder if type(holder) is dict else range(len(holder))))
        )
        if type(holder[key]) not in (dict, list) or not data.draw(st.integers(0, 3)):
            break
        holder = holder[key]
    holder[key] = data.draw(JSON)
    try:
        program = boolang.loads(json.dumps(document))
        steps = bind(program, dict.fromkeys(program.parameters, 1)).steps
    except boolang.BoolangError as error:
        assert str(error)
    else:
        assert len(steps) == len(program.loads) - 1 and program.plain().disassemble()
