"""`strop serve` in a process of its own, on a free port of the loopback address, driven by the `openai` package."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from decoder_folders import CONTEXT, END, TEMPLATE, scripted, write_decoder

import strop
from strop.server import guards
from strop.server.app import application, listen, server_for

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello, a secret"}]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions
ENDLESS = {"logit_bias": {END: -100}}
SOAK_ROUNDS = 100 if os.environ.get("STROP_LONG") else 8


@contextlib.contextmanager
def serving(model, *options, key="none"):
    """A client, with the server's `pid`. The server must stop at Ctrl-C, having printed nothing but its address."""
    command = [sys.executable, "-m", "strop", "serve", str(model), "--port", "0", "--threads", "1", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("Serving")).split()[-1]
            assert address.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=address, api_key=key, max_retries=0, timeout=120) as client:
                client.pid = server.pid
                yield client
            server.send_signal(signal.SIGINT)
            assert (server.communicate(timeout=30)[0], server.returncode) == ("", 0)
        finally:
            server.kill()


@contextlib.contextmanager
def serving_here(decoder, **policy):
    """For tests that steer the engine."""
    policy = guards.Policy(**policy)
    server = server_for(application(decoder, ["tiny"], policy), policy)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            with openai.OpenAI(base_url=address, api_key="none", max_retries=0, timeout=30) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def connect(client):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30))


def raw(client, body=b"{}", headers=None, path="/v1/completions", method="POST"):
    with connect(client) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read(), response.headers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("tiny", numbered=False))


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--max-body", "1") as client:
        yield client


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        client.completions.create(model="other", prompt="a")


def test_chat_completions_whole_and_streamed(client, folder):
    wanted = strop.generate(folder, HELLO, max_tokens=30, logprobs=2)
    request = {
        "model": "tiny",
        "messages": HELLO,
        "temperature": 0,
        "max_tokens": 30,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            streamed = stream.current_completion_snapshot
    for response in (whole, streamed):
        (choice,) = response.choices
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            wanted.text,
            "length",
        )
        assert [each.bytes for each in choice.logprobs.content if each.token != "<s>"] == [
            [t] for t in wanted.tokens if t < 256
        ]
        tops = [top.logprob for each in choice.logprobs.content for top in each.top_logprobs]
        assert tops == pytest.approx([value for each in wanted.logprobs for value in each.top.values()], abs=1e-3)
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(wanted.prompt_tokens), 30)
    assert streamed.usage.prompt_tokens_details.cached_tokens == len(wanted.prompt_tokens) - 1


def test_completions_of_several_prompts(client, folder):
    decoder, options = strop.Decoder(folder), {"temperature": 0.8, "frequency_penalty": 0.5, "stop": ["e", "zz"]}
    wanted = [
        decoder.generate(p, chat=False, max_tokens=16, seed=s, min_p=0.1, **options).text for p in "ab" for s in (4, 5)
    ]
    request = {"model": "tiny", "n": 2, "seed": 4, "extra_body": {"min_p": 0.1}, **options}
    assert [choice.text for choice in client.completions.create(prompt=["a", "b"], **request).choices] == wanted
    texts = [""] * 4
    for chunk in client.completions.create(prompt=[[97], [98]], stream=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == wanted
    (choice,) = client.completions.create(model="tiny", prompt=[7] * CONTEXT, logprobs=1, temperature=0).choices
    assert (choice.finish_reason, list(choice.logprobs.top_logprobs[0])) == ("length", choice.logprobs.tokens)
    assert client.completions.create(model="tiny", prompt="a", max_tokens=0).choices[0].text == ""


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "a"}}, "audio"),
        ({"store": True}, "store"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 10**400}, "top_p"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"stop": [""]}, "stop"),
        ({"stop": "x" * 5000}, "stop"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}},
            "response_format",
        ),
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "which the template refuses"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a secret " * 100_000}]}, "messages"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields, param, client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ({"body": b"{"}, 400),
        ({"body": b"[]"}, 400),
        ({"body": b"\xff\xfe\xfd"}, 400),
        ({"body": b"[" * 100_000}, 400),
        ({"body": b'{"prompt": "\\ud800"}'}, 400),
        ({"body": b'{"prompt": "a", "\\ud800": 1}'}, 400),
        ({"body": b'{"prompt": "a", "temperature": NaN}'}, 400),
        ({"body": b'{"prompt": [1, null]}'}, 400),
        ({"body": b"", "headers": {"Content-Length": str(2 << 20)}}, 413),
        ({"body": iter([b" " * 65536] * 17)}, 413),
        ({"path": "/v1/embeddings"}, 404),
        ({"method": "GET"}, 405),
        ({"headers": {"Origin": "https://site.example"}}, 403),
        ({"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ({"headers": {"Host": "site.example"}}, 403),
    ],
)
def test_a_bad_request_gets_an_error_body(arguments, status, client):
    found, body, _ = raw(client, **arguments)
    assert found == status and json.loads(body)["error"].keys() == {"message", "type", "param", "code"}


def test_a_wrong_path_is_told_the_right_ones(client):
    assert b"POST /v1/chat/completions" in raw(client, path="/chat/completions")[1]


def test_a_top_p_of_zero_takes_the_likeliest_token(client, folder):
    (choice,) = client.completions.create(model="tiny", prompt="a", top_p=0).choices
    assert choice.text == strop.generate(folder, "a", chat=False, max_tokens=16).text


def test_an_oversized_request_is_refused_and_the_client_can_go_on(client):
    with pytest.raises(openai.APIStatusError) as refusal:
        client.completions.create(model="tiny", prompt="a" * (20 << 20))
    assert (refusal.value.status_code, refusal.value.code) == (413, "request_too_large")
    assert client.completions.create(model="tiny", prompt="a").choices


def test_a_key_and_an_allowed_site(folder):
    site = "https://site.example"
    with serving(folder, "--key", "sesame", "--allow-origin", site, key="sesame") as client:
        assert client.models.list(extra_headers={"Origin": site}).data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sesam").models.list()
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers={"Origin": "https://other.example"})
        status, _, headers = raw(
            client, b"", {"Origin": site, "Access-Control-Request-Method": "POST"}, method="OPTIONS"
        )
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, site)


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(streams, folder):
    decoder, passes, may_run = strop.Decoder(folder), [], threading.Event()
    run = decoder.engine.run
    decoder.engine.run = lambda rows: (passes.append(rows[0][1]), may_run.wait(30), run(rows))[-1]

    def until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def status():
        return raw(client, path="/v1/models", method="GET")[0]

    with serving_here(decoder, parallel=1, queue=1) as client:
        with connect(client) as running, connect(client) as waiting:
            for connection in (running, waiting):
                connection.request("POST", "/v1/completions", json.dumps({"prompt": "ab", "stream": streams} | ENDLESS))
            until(lambda: passes and status() == 429)
            with pytest.raises(openai.RateLimitError):
                client.completions.create(model="tiny", prompt="a")
        until(lambda: status() == 200)
        time.sleep(0.2)  # for the second to leave too
        may_run.set()
        client.completions.create(model="tiny", prompt="z", max_tokens=1)
    assert passes == [[97, 98], [122]]


def test_answers_in_progress_are_told_that_the_server_stops(folder):
    decoder, are_running = strop.Decoder(folder), threading.Event()
    run = decoder.engine.run

    def run_slowly(rows):
        if len(rows) == 2:
            are_running.set()
        time.sleep(0.05)
        return run(rows)

    decoder.engine.run = run_slowly
    with contextlib.ExitStack() as stack:
        with serving_here(decoder) as client:
            connections = [stack.enter_context(connect(client)) for _ in range(2)]
            for connection, streams in zip(connections, (False, True)):
                request = {"prompt": "a", "max_tokens": 600, "stream": streams} | ENDLESS
                connection.request("POST", "/v1/completions", json.dumps(request))
            assert are_running.wait(30)
        assert all(b"the server is stopping" in connection.getresponse().read() for connection in connections)


def test_a_body_that_never_comes_is_given_up(folder, monkeypatch):
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.1)
    with serving_here(strop.Decoder(folder)) as client:
        assert raw(client, b"{", {"Content-Length": "10"})[0] == 408


def test_a_failure_within_a_stream_is_an_error(folder):
    with serving_here(strop.Decoder(folder), cache_bytes=1) as client, pytest.raises(openai.APIError, match="cache"):
        list(client.completions.create(model="tiny", prompt="a", stream=True, **ENDLESS))


def test_calls_of_tools(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    calls = "{{ messages[1].tool_calls[0].function.arguments.city if messages[1] }}"
    (tmp_path / "chat_template.jinja").write_text("<tool_call>{{ tools[0].function.name }}" + calls + TEMPLATE)
    script = 'Let me <look>.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    request = {"model": "tiny", "messages": HELLO, "tools": tools}
    with serving_here(scripted(strop.Decoder(tmp_path), script)) as client:
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        later = client.chat.completions.create(**request | {"messages": [*HELLO, whole.choices[0].message]})
    for choice in (whole.choices[0], streamed.choices[0]):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content.strip()) == ("tool_calls", "Let me <look>.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zürich"})
    assert later.usage.prompt_tokens - whole.usage.prompt_tokens == len("Zürich[assistant] Let me <look>.$\n".encode())


def resident_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def test_memory_stays_flat_in_a_soak(client):
    def call(i):
        request = {"model": "tiny", "prompt": f"{i} " * (i % 90 + 1), "max_tokens": 12, **ENDLESS}
        if i % 4 == 0:
            with client.completions.create(**request | {"max_tokens": 600}, stream=True) as stream:
                next(stream)
        elif i % 4 == 1:
            assert raw(client, b"{" * 200_000)[0] == 400
        else:
            assert client.completions.create(**request).usage.completion_tokens == 12

    held = []
    with ThreadPoolExecutor(8) as pool:
        for turn in range(SOAK_ROUNDS):
            list(pool.map(call, range(100 * turn, 100 * turn + 100)))
            held.append(resident_megabytes(client.pid))
    print("MB after each hundred requests:", *map(round, held))
    assert held[-1] < held[len(held) // 2 - 1] + 4


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]
    is_large: bool


def test_a_trained_model_answers_callers_together_as_it_does_alone():
    questions = [f"Tell me about the number {i}." + " Go on." * 40 * (i == 3) for i in range(6)]
    with serving(SMOLLM2) as client:

        def ask(question):
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(model=SMOLLM2, messages=messages, temperature=0, max_tokens=12)

        with ThreadPoolExecutor(len(questions)) as pool:
            together = [each.choices[0].message.content for each in pool.map(ask, questions)]
        assert together == [ask(question).choices[0].message.content for question in questions]
        messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        parsed = client.chat.completions.parse(model=SMOLLM2, messages=messages, temperature=0, response_format=Capital)
        assert parsed.choices[0].message.parsed.city == "Paris"


def test_audio_transcriptions(tmp_path):
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "a.wav", "Hello, this is a test."], check=True)
    request = {"model": "openai/whisper-tiny", "file": ("a.wav", (tmp_path / "a.wav").read_bytes())}
    with serving("openai/whisper-tiny") as client:
        create = client.audio.transcriptions.create
        text = create(**request).text
        assert "hello, this is" in text.lower() and client.audio.translations.create(**request).text
        verbose = create(**request, response_format="verbose_json", language="en", temperature=0)
        assert verbose.segments[0].text.strip() == text and 0 < verbose.segments[0].end <= verbose.duration
        assert create(**request, response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
        refused = {"file": ("a.wav", b"not audio"), "language": "klingon", "timestamp_granularities": ["word"]}
        for name, value in refused.items():
            with pytest.raises(openai.BadRequestError, match="not audio" if name == "file" else name):
                create(**request | {name: value})
        assert raw(client, path="/v1/audio/transcriptions")[0] == 400
