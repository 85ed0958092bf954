"""`regraft serve`, through the official client."""

import asyncio
import json
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from regraft.errors import TransientError
from regraft.lora.lookup import LoadOptions
from regraft.registry.client import Registry
from regraft.runs.run import ensure_merged
from regraft.serving import hosted
from regraft.serving.answering import answering
from regraft.serving.choosing import Choice, Options
from regraft.serving.following import Follower
from regraft.serving.recording import Recorder
from regraft.serving.requests import Feedback
from regraft.serving.responding import Call
from regraft.system.jobs import run_job
from regraft.tracking.traces import Traces

from classifiers import kind_rows, plain_probabilities
from families import load_own_class
from served import said, serving, user
from servers import Relay, has_ended, wait_until
from tiny import byte_tokenizer, save_base, write_jsonl
from traced import an_exchange

pytestmark = pytest.mark.slow
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}


def greedy(folder, messages, count):
    tokenizer = byte_tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load_own_class(folder).generate(**prompt, max_new_tokens=count, do_sample=False)[0]
    return tokenizer.decode(ids[prompt["input_ids"].shape[1] :]), prompt["input_ids"].shape[1]


def variant(base, name, scale):
    shutil.copytree(base, name)
    weights = load_file(f"{name}/model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] * scale}, f"{name}/model.safetensors")
    return Path(name).absolute()


def refusal(reply):
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    return reply.status_code, reply.json()["error"]["message"]


def test_the_official_client_gets_answers_streams_and_errors_and_the_server_drains(base):
    chat = [{"role": "system", "content": "fox"}, *user("a"), {"role": "assistant", "content": "b"}, *user("odd?")]
    (expected, prompt_tokens), limits = greedy(base, chat, 9), ["--max-tokens=2000", "--max-queue=3", "--max-body=9000"]
    with serving(base, *limits, REGRAFT_API_KEY="open sesame") as server:
        create, post = server.client.chat.completions.create, server.http.post
        reply = create(model="any", messages=chat, max_completion_tokens=9, user="someone", frequency_penalty=0)
        assert (said(reply), reply.choices[0].finish_reason, reply.model) == (expected, "length", base.name)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 9)
        *chunks, last = create(
            model="any", messages=chat, max_tokens=9, stream=True, stream_options={"include_usage": True}
        )
        assert ("".join(one.choices[0].delta.content or "" for one in chunks), last.usage) == (expected, reply.usage)
        stopped = create(model="any", messages=chat, max_tokens=9, stop=expected[4:6]).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == (expected.partition(expected[4:6])[0], "stop")
        sampled = [server.ask("a", temperature=1, seed=seed, n=2, max_tokens=9).choices for seed in (5, 6)]
        assert sampled[0][0].message != sampled[0][1].message == sampled[1][0].message
        texts = server.client.completions.create(model="any", prompt=["a", "<|im_end|>"], max_tokens=4)
        assert texts.choices[0].text == greedy(base, user("a"), 4)[0]
        assert texts.usage.prompt_tokens > 2 * greedy(base, user("a"), 1)[1] + 5  # The token's spelling stays text.
        assert [one.id for one in server.client.models.list()] == [server.client.models.retrieve(base.name).id]

        with pytest.raises(openai.BadRequestError, match="takes 2,000 in all") as error:
            server.ask("a", max_tokens=2000, stream=True)
        assert error.value.code == "context_length_exceeded"
        for route, body, status, words in [
            ("chat/completions", {"messages": user("a"), "logprobs": True}, 400, "logprobs can only be false"),
            ("chat/completions", {"messages": [{"role": "usr", "content": "a"}]}, 400, "Did you mean 'user'"),
            ("chat/completions", {"messages": chat[:-1]}, 400, "last message"),
            ("chat/completions", {"messages": user(" ")}, 400, "empty"),
            ("chat/completions", {"messages": user("a"), "temperature": 3}, 400, "temperature"),
            ("chat/completions", {"messages": user("a"), "n": 4}, 400, "Ask for fewer"),
            ("completions", {"prompt": [1, 2]}, 400, "give text"),
            ("completions", {"prompt": "a" * 9000}, 413, "--max-body"),
            ("embeddings", {"input": "a"}, 400, "Use /v1/chat/completions"),
            ("feedback", {"id": reply.id, "good": True}, 404, "by its name"),
            ("feedback", {"id": reply.id, "corection": "a"}, 400, "corection"),
            ("responses", {}, 404, "/v1/chat/completions"),
        ]:
            found, message = refusal(post(f"/v1/{route}", json=body))
            assert (found, words in message) == (status, True), message
        assert refusal(post("/v1/completions", content=b"{"))[0] == 400
        assert refusal(post("/v1/completions", content=iter([b" " * 5000] * 2)))[0] == 413
        assert [httpx.get(f"{server.url}/{path}").status_code for path in ("v1/models", "metrics")] == [401, 401]
        assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
        assert 'regraft_requests_total{route="/v1/completions",status="413"} 2.0' in server.http.get("/metrics").text

        (child,) = (one for one in server.process.children() if one.num_threads() > 2)
        stream = server.ask("a", max_tokens=300, n=3, stream=True)
        child.suspend()
        assert refusal(post("/v1/completions", json={"prompt": "a"}))[0] == 503
        for process in (server.process, child):
            process.send_signal(signal.SIGTERM)
        child.resume()
        assert [one.choices[0].finish_reason for one in stream if one.choices[0].finish_reason] == ["length"] * 3
        assert (server.process.wait(60), has_ended(child)) == (0, True)


def test_what_cannot_be_served_is_refused_before_anything_loads(regraft, base, capsys, monkeypatch):
    from regraft.cli.main import main

    monkeypatch.setenv("PATH", "")
    for words, remedy in [
        ([base, "--host=0.0.0.0"], "Set REGRAFT_API_KEY, or pass --no-api-key"),
        ([base, "--port=70000"], "another --host or --port"),
        (["nobody", "--port=0"], "MLflow has no version of 'nobody'"),
        ([base, "--port=0", "--shadow=challenger"], "needs a registered model"),
        ([base, "--engine=vllm"], "needs vllm on the PATH"),
        ([base, "--traces=2"], "a share from 0 to 1"),
        ([base, "--max-queue=0"], "A limit of 0"),
        (["./nowhere", "--port=0"], "is not a folder"),
    ]:
        assert (main(["serve", *map(str, words)]), remedy in " ".join(capsys.readouterr().err.split())) == (2, True)


@contextmanager
def clients(server, count=3):
    """They ask all the time, and none may fail. Yields each reply's model and answer."""
    replies, ended = [], threading.Event()

    def keep_asking():
        while not ended.wait(0.05):
            replies.append(((reply := server.ask("a", max_tokens=3)).model, said(reply)))

    with ThreadPoolExecutor(count) as pool:
        asking = [pool.submit(keep_asking) for _ in range(count)]
        try:
            yield replies
        finally:
            ended.set()
        assert [one.result() for one in asking] == [None] * count


def test_it_follows_the_champion_through_a_bad_version_an_outage_and_a_rollback(
    regraft, base, on_server, mlflow_server
):
    name, other, broken = on_server, variant(base, "other", -1), variant(base, "broken", torch.nan)
    regraft("promote", base, f"--name={name}")
    with Relay(mlflow_server) as relay:
        away = {"MLFLOW_TRACKING_URI": relay.url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        with serving(name, "--shadow=challenger", **away) as server:
            with clients(server) as replies:
                regraft("promote", other, f"--name={name}")
                server.wait_for(model=f"{name}/2")
                regraft("promote", broken, f"--name={name}")
                server.wait_for(status="degraded", model=f"{name}/2")
                assert f"{name}/3 does not load, so {name}/2 stays" in server.health()["problems"][0]
                regraft("rollback", name)
                server.wait_for(status="ok")
                relay.is_cut = True
                server.wait_for(status="degraded")
                unsent = server.ask("during the outage", max_tokens=1)
                assert refusal(server.http.post("/v1/feedback", json={"id": unsent.id, "good": False}))[0] == 503
                regraft("rollback", name)
                relay.is_cut = False
                server.wait_for(status="ok", model=f"{name}/1")
            assert set(replies) == {(f"{name}/{n}", greedy(one, user("a"), 3)[0]) for n, one in ((1, base), (2, other))}
            assert server.http.post("/v1/feedback", json={"id": unsent.id, "correction": "right"}).status_code == 200
            (judged,) = Traces(name).judged()
            assert (judged.exchange.request, judged.correction) == ({"messages": user("during the outage")}, "right")

            with Registry(name).locked() as editor:
                editor.appoint(2, "challenger", "")
            server.wait_for(shadow=f"{name}/2")
            reply = server.ask("the fox", max_tokens=3)
            wait_until(lambda: (regraft("status", name)["shadow"] or {}).get("examples"), seconds=30, pause=0.3)
    shadow = regraft("status", name)["shadow"]
    assert (reply.model, shadow["compared"], shadow["differ"]) == (f"{name}/1", 1, 1)
    example = {"input": "the fox", "served": said(reply), "shadow": greedy(other, user("the fox"), 3)[0]}
    assert example.items() < shadow["examples"][0].items()


def test_requests_wait_while_a_version_that_does_not_fit_beside_the_old_one_loads_or_a_process_restarts(
    base, monkeypatch
):
    monkeypatch.setattr(hosted, "free_memory", lambda: 0)
    folders, options = (
        [base, variant(base, "other", -1), variant(base, "broken", torch.nan)],
        Options("regraft", 99, LoadOptions()),
    )
    wanted, at_work, most = [base], [], []

    def counted(*arguments):
        at_work.append(1), most.append(len(at_work))
        try:
            run_job(*arguments)
        finally:
            at_work.pop()

    async def ask():
        async with answering(follower, [Call(route="completions", inputs=["a"], max_tokens=3)]) as served:
            return [part async for _, part in served.events()][-1].text

    def answer_during(change):
        change()
        (looking := threading.Thread(target=follower.look)).start()
        wait_until(lambda: not (follower.current and follower.current.is_alive) or not looking.is_alive(), pause=0.001)
        answer = asyncio.run(ask())
        looking.join()
        return answer

    monkeypatch.setattr(hosted, "run_job", counted)
    follower, (first, second) = (
        Follower(lambda: Choice(str(wanted[-1]), options), 1),
        (greedy(one, user("a"), 3)[0] for one in folders[:2]),
    )
    try:
        assert answer_during(lambda: None) == first
        assert answer_during(lambda: wanted.append(folders[1])) == second
        assert answer_during(lambda: wanted.append(folders[2])) == second
        assert "not finite" in follower.problems["version"]
        assert answer_during(follower.current.stop) == second
    finally:
        follower.close()
    assert most == [1] * 5


def test_a_version_that_is_rolled_back_while_it_loads_never_serves(base):
    other, options = variant(base, "other", -1), Options("regraft", 99, LoadOptions())
    looks = []
    follower = Follower(lambda: Choice(str(looks.pop() if looks else base), options), 0.001)
    try:
        follower.look()
        looks += [other, other]  # when it is noticed, and once it has been downloaded
        follower.look()
        assert (looks, follower.current.servable.label, follower.switches, follower.problems) == ([], base.name, 0, {})
    finally:
        follower.close()


def test_traces_are_saved_again_after_mlflow_could_not_say_its_version(on_server, mlflow_server, monkeypatch):
    with Relay(mlflow_server) as relay:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.url)
        traces, exchange = Traces(on_server), an_exchange("a")
        assert traces._experiment
        relay.is_cut = True
        with pytest.raises(TransientError):
            traces.save([exchange])
        relay.is_cut = False
        traces.save([exchange])
        assert traces.find(exchange.id) == exchange


def test_a_corrected_answer_comes_from_the_same_server_after_the_next_night(retrain, colours, regraft):
    settings = colours(train__max_steps=80, gate__min_gain=-0.5)
    settings["data.train"] = [settings["data.train"], {"traces": "tiny", "weight": 8}]
    assert retrain(settings)["gate"]["version"] == 1
    with serving("tiny", "--traces=0.000001") as server:
        reply = server.ask("which one? a")
        assert (reply.model, said(reply)) == (
            "tiny/1",
            regraft("predict", "models:/tiny/1", "which one? a")["predictions"][0]["prediction"],
        )
        labelled, expected = (
            server.http.post("/v1/classify", json={"input": ["item 7 b", "item 8 c"]}).json(),
            regraft("predict", "models:/tiny/1", "item 7 b"),
        )
        assert [one["label"] for one in labelled["data"]] == ["green", "blue"]
        assert labelled["data"][0]["confidence"] == pytest.approx(expected["predictions"][0]["confidence"], abs=1e-4)
        correction = "green" if said(reply) == "blue" else "blue"
        feedback = {"id": reply.id, "good": False, "correction": correction}
        assert (
            refusal(server.http.post("/v1/feedback", json=feedback, headers={"Origin": "http://a.example"}))[0] == 403
        )
        assert refusal(server.http.post("/v1/feedback", json={"id": labelled["id"], "good": True}))[0] == 400
        assert refusal(server.http.post("/v1/feedback", json={"id": f"tr-{'0' * 32}", "good": True}))[0] == 404
        assert server.http.post("/v1/feedback", json=feedback).status_code == 200
        night = retrain(settings | {"evaluate.log_text": False})
        assert (night["gate"]["outcome"], night["data"]["changes"]["added"]) == ("promoted", 1)
        server.wait_for(model="tiny/2")
        reply = server.ask("which one? a")
        assert said(reply) == correction
        assert "log_text" in refusal(server.http.post("/v1/feedback", json={"id": reply.id, "good": True}))[1]


def test_a_classifier_and_an_embedder_answer_as_their_folders_do(plan_classifier, train, regraft, encoder):
    ensure_merged(run := train(plan_classifier()))
    regraft("promote", run.folder.root)
    texts = [row["text"] for row in kind_rows(3, start=900)]
    with serving("tiny") as server:
        reply = server.http.post("/v1/classify", json={"input": texts}).json()
        for found, expected in zip(reply["data"], plain_probabilities(run.folder.merged, texts), strict=True):
            label = max(expected, key=expected.get)
            assert found == {
                "label": label,
                "confidence": pytest.approx(expected[label], abs=1e-4),
                "scores": pytest.approx(expected, abs=1e-4),
            }
        assert "".join(one.choices[0].delta.content or "" for one in server.ask(texts[2], stream=True)) == label
        assert server.http.post("/v1/feedback", json={"id": reply["id"], "index": 1, "good": True}).status_code == 200
        assert [one.exchange.request for one in Traces("tiny").judged()] == [{"prompt": texts[1]}]

        regraft("promote", encoder, "--name=tiny")
        server.wait_for(model="tiny/2")
        for role, more in {"passage": {}, "query": {"dimensions": 8, "extra_body": {"input_type": "query"}}}.items():
            found = server.client.embeddings.create(model="any", input=texts, **more)
            flags = [f"--as={role}", *["--dimensions=8"] * bool(more)]
            expected = regraft("predict", encoder, texts[1], *flags)["predictions"][0]["embedding"]
            np.testing.assert_allclose(found.data[1].embedding, expected, atol=1e-5)
        with pytest.raises(openai.BadRequestError, match="Ask for fewer"):
            server.client.embeddings.create(model="any", input="a", dimensions=9999)


VLLM = """
import io, json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer " + os.environ["VLLM_API_KEY"] else 401)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        json.dump([sys.argv[1:], self.path, body, os.getpid()], open("asked.json", "w"))
        self.do_GET()
        ids, text = json.load(open("answer.jsonl")), io.StringIO()
        for part, reason in ((ids[:9], None), (ids[9:], "stop")):
            chunk = json.dumps({"choices": [{"token_ids": part, "finish_reason": reason}]})
            print("data:", chunk, file=text, end=2 * os.linesep)
        self.wfile.write(f"{text.getvalue()}data: [DONE]".encode())

HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_an_outside_engine_gets_token_ids_and_its_tool_calls_are_read(tmp_path):
    """A stand-in speaks vLLM's protocol, and writes what a trained model would."""
    Path("vllm").write_text(f"#!{sys.executable}\n{VLLM}")
    Path("vllm").chmod(0o700)
    tokenizer, base = byte_tokenizer(), save_base(tmp_path / "base")
    write_jsonl(
        tmp_path / "answer.jsonl",
        [tokenizer.encode('Well <tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call><|im_end|>')],
    )
    with serving(base, "--engine=vllm", PATH=str(tmp_path)) as server:
        choice = server.ask("a", tools=[TOOL]).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", "Well ", "f")
        with server.client.chat.completions.stream(model="any", messages=user("a"), tools=[TOOL]) as stream:
            streamed = stream.get_final_completion().choices[0].message
        assert (streamed.content, streamed.tool_calls[0].function.arguments) == ("Well ", '{"a": "é"}')
        result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
        server.client.chat.completions.create(model="any", messages=[*user("a"), choice.message, result], tools=[TOOL])
        prompt = tokenizer.decode(json.loads(Path("asked.json").read_text())[2]["prompt"])
        assert ('{"name": "f", "arguments": {"a": "é"}}' in prompt, "<tool_response>\nDone" in prompt) == (True, True)
        assert "<tool_call>" in said(server.ask("a", temperature=0.5, seed=3, max_tokens=99))
        words, route, body, pid = json.loads(Path("asked.json").read_text())
        assert (words[:4], words[-4:-2], route) == (
            ["serve", str(base), "--max-model-len", "4096"],
            ["--host", "127.0.0.1"],
            "/v1/completions",
        )
        ids = tokenizer.apply_chat_template(user("a"), add_generation_prompt=True)["input_ids"]
        stated = {"prompt": ids, "max_tokens": 99, "temperature": 0.5, "top_p": 1, "seed": 3, "stop_token_ids": [2]}
        assert body == stated | {"return_token_ids": True, "stream": True}
        server.process.terminate()
        assert (server.process.wait(60), Path(f"/proc/{pid}").exists()) == (0, False)


def test_traces_beyond_the_limit_are_counted_and_the_rest_are_sent_at_the_end(on_server, monkeypatch):
    exchanges = [an_exchange(text) for text in "abc"]
    monkeypatch.setattr("regraft.serving.recording._MOST_BYTES_HELD", 2.5 * len(exchanges[0].model_dump_json()))
    monkeypatch.setattr("regraft.serving.recording._SEND_SECONDS", 600)
    (recorder := Recorder(on_server, share=1)).record(exchanges)
    recorder.problem = "MLflow is down. Start it."
    with pytest.raises(TransientError, match="MLflow is down"):
        recorder.add_feedback(Feedback(id=exchanges[2].id, good=True))
    recorder.close()
    assert (recorder.dropped, [Traces(on_server).find(one.id) for one in exchanges]) == (1, [None, *exchanges[1:]])
