"""Every part of a chat request reaches the template, or is refused."""

import pytest

from fusedops import LLM
from tests.engine.tiny import add_byte_tokenizer, greedy, save_tiny

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ mood }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    ";{% endfor %}"
    "{% if add_generation_prompt %}bot:{% endif %}"
)
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
ONLY_TEXT = "{% for m in messages if m.content is string %}{{ m.content }}{% endfor %}"
CALLS_IF_NONE = "{% for m in messages if m.content is none %}{{ m.tool_calls }}{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("model"), vocab_size=257)
    add_byte_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return LLM(folder, device="cpu")


def rendered(llm, messages, **options):
    return llm.get_tokenizer().decode(llm.chat(messages, greedy(1), **options)[0].prompt_token_ids)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"tools": TOOLS}, "[clock]user: hi;bot:"),
        ({"chat_template_kwargs": {"mood": "calm "}}, "calm user: hi;bot:"),
        ({"add_generation_prompt": False}, "user: hi;"),
        ({"continue_final_message": True}, "user: hi"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "user: hi"),
    ],
)
def test_options_reach_the_template(llm, options, prompt):
    assert rendered(llm, HI, **options) == prompt


def test_text_parts_are_joined(llm):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert rendered(llm, [{"role": "user", "content": parts}]) == "user: a\nb;bot:"


def calling(arguments):
    call = {"type": "function", "function": {"name": "clock", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize("arguments", [{"zone": "UTC"}, '{"zone":"UTC"}'])
def test_a_tool_calls_arguments_are_encoded_once(llm, arguments):
    assert rendered(llm, calling(arguments)) == 'assistant: {"zone": "UTC"};bot:'


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        ("{# tools #}No tools. " + PLAIN, HI, {"tools": TOOLS}, "never reads tools"),
        ("{% if system %}{{ tools }}{% endif %}" + PLAIN, HI, {"tools": TOOLS}, "reads tools"),
        (PLAIN, HI, {"chat_template_kwargs": {"tools": TOOLS}}, "never reads tools"),
        ("mood " + PLAIN, HI, {"chat_template_kwargs": {"mood": "calm"}}, "never reads mood"),
        (PLAIN, [HI[0] | {"images": ["a.png"]}], {}, "never reads images"),
        (PLAIN, HI + calling({}), {}, "never reads tool_calls"),
        (PLAIN + CALLS_IF_NONE, HI + calling({}), {}, "never reads tool_calls"),
        *(
            (ONLY_TEXT, [*HI, {"role": "tool", "content": result}], {}, "1, .* pass json.dumps")
            for result in ({"hour": 7}, [{"hour": 7}], [], 0, True)
        ),
        (ONLY_USERS, [{"role": "system", "content": "hi"}, *HI], {}, "leaves out message 0"),
        (ONLY_USERS, [*HI, {"role": "tool", "content": ["7"]}], {}, "whose role is 'tool'"),
    ],
)
def test_what_the_template_would_leave_out_is_refused(
    llm, monkeypatch, template, messages, options, message
):
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", template)
    with pytest.raises(ValueError, match=message):
        llm.chat(messages, **options)


@pytest.mark.parametrize("result", [{"hour": 7}, [{"type": "zone", "hour": 7}], [7], [], 0])
def test_a_tools_result_may_be_any_json_value(llm, result):
    assert rendered(llm, [{"role": "tool", "content": result}]) == f"tool: {result};bot:"


@pytest.mark.parametrize("calls", [None, []])
def test_a_field_that_is_null_is_absent(llm, monkeypatch, calls):
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", PLAIN + " {{ messages[0] | list }}")
    messages = [HI[0] | {"tool_calls": calls, "refusal": None}]
    assert rendered(llm, messages) == "hi ['role', 'content']"


def test_what_changes_nothing_by_design_is_accepted(llm, monkeypatch):
    assert rendered(llm, HI, tools=[], chat_template_kwargs={"mood": ""}) == "user: hi;bot:"
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", PLAIN)
    assert rendered(llm, [{"role": "tool", "name": "clock", "content": "7"}]) == "7"
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", "{{ messages | tojson }}")
    assert '"mood": "calm"' in rendered(llm, [HI[0] | {"mood": "calm"}])


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([{"role": None, "content": "hi"}], {}, "role is None, expected text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "part of type 'image_url'"),
        ([{"role": "user", "content": 7}], {}, "content is 7, expected text"),
        (calling("{zone"), {}, "a tool call's arguments are not JSON"),
        (HI, {"tools": TOOLS[0]}, "tools is .* expected a list"),
        (HI, {"chat_template_kwargs": {"truncation": True}}, "has truncation, which can't"),
        (HI, {"continue_final_message": True, "add_generation_prompt": True}, "can't both"),
    ],
)
def test_what_cant_reach_the_template_is_refused(llm, messages, options, message):
    with pytest.raises(ValueError, match=message):
        llm.chat(messages, **options)
