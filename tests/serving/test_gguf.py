"""GGUF files, run by the real llama.cpp."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from regraft.runs.run import ensure_merged
from regraft.serving.gguf.modelfile import modelfile

from families import load_own_class, save_family
from served import said, serving, user
from servers import free_port, is_healthy, running
from tiny import CHATML, CORPUS, SPECIAL, byte_tokenizer, save_base

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="'make install-llama' installs llama.cpp")
TEXT = "It's 12345 even?  the quick\n\nbrown Fox é😀 "
LLAMA3_CUTS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
LLAMA3_CUTS += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 4}
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}


def llama3_tokenizer():
    core = Tokenizer(models.BPE())
    cuts = [pre_tokenizers.Split(Regex(LLAMA3_CUTS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(cuts), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator([*CORPUS, TEXT], trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet))
    return with_a_bos(core)


def byte_fallback_tokenizer(starts_with_a_space=True):
    """Like Mistral's or, without the space, Gemma's."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(special_tokens=[*SPECIAL, *(f"<0x{n:02X}>" for n in range(256))])
    )
    learnt = json.loads(core.to_str())["model"]
    core = Tokenizer(models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"])), byte_fallback=True))
    core.add_special_tokens(SPECIAL)
    if starts_with_a_space:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * starts_with_a_space)
    return with_a_bos(core)


def gemma_tokenizer():
    return byte_fallback_tokenizer(False)


def with_a_bos(core):
    core.post_processor = processors.TemplateProcessing(f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template="{{ bos_token }}" + CHATML
    )


@contextmanager
def llama_server(file):
    url = f"http://127.0.0.1:{(port := free_port())}"
    exact = [
        "--cache-type-k",
        "f32",
        "--cache-type-v",
        "f32",
        "--flash-attn",
        "off",
        "--threads",
        "1",
        "--ctx-size",
        "256",
    ]
    command = ["llama-server", "--model", Path(file).absolute(), "--port", port, "--offline", *exact]
    with running(command, Path("llama.log").absolute(), lambda: is_healthy(url)):
        yield lambda route, **body: httpx.post(f"{url}/{route}", json=body).raise_for_status().json()


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tokenizer", "settings"),
    [
        ("llama", llama3_tokenizer, {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "padding": 5}),
        ("mistral", byte_fallback_tokenizer, {}),
        ("qwen2", byte_tokenizer, {"rope_parameters": YARN, "max_position_embeddings": 256}),
        ("qwen2", byte_tokenizer, {}),
        ("qwen3", byte_tokenizer, {"tie_word_embeddings": True, "head_dim": 16}),
        ("gemma", gemma_tokenizer, {}),
        ("gemma2", gemma_tokenizer, GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
        ("gemma3_text", gemma_tokenizer, GEMMA3),
        ("Gemma 3", None, GEMMA3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_llama_cpp_makes_the_same_tokens_and_probabilities(regraft, tmp_path, family, tokenizer, settings):
    folder = tmp_path / "base"
    save_base(folder, family, tokenizer(), **settings) if tokenizer else save_family(folder, family, **settings)
    model, tokenizer = load_own_class(folder), transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():  # A new model's norms and biases are all alike, and would hide a mix-up.
        for weight in (weight for weight in model.parameters() if weight.ndim == 1):
            weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    ids = tokenizer.apply_chat_template(user(TEXT), add_generation_prompt=True)["input_ids"]
    expected = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        assert "scores" not in regraft("export", folder, "--format=gguf", "--out=out")
    with llama_server("out/model.gguf") as post:
        assert post("tokenize", content=tokenizer.decode(ids))["tokens"] == ids
        letters = {"grammar": "root ::= [a-z]+"}  # llama.cpp fails on the stray bytes that a random model writes.
        usage = post("v1/chat/completions", messages=user(TEXT), max_tokens=1, **letters)["usage"]
        assert usage["prompt_tokens"] == len(ids)
        found = post("completion", prompt=ids, n_predict=2, n_probs=20, **letters)
    likeliest = found["completion_probabilities"][0]["top_logprobs"]
    assert [one["logprob"] for one in likeliest] == pytest.approx(
        [expected[one["id"]].item() for one in likeliest], abs=5e-3
    )


@needs_llama_cpp
@pytest.mark.parametrize("system", [None, 'Say "it".'])
def test_a_trained_model_answers_alike_as_a_file_and_behind_serve(plan, finish, colours, regraft, tmp_path, system):
    base = save_base(tmp_path / "base", tokenizer=byte_fallback_tokenizer())
    finish(run := plan(**colours(model__base=base, data__system=system, train__max_steps=80)))
    own = json.loads((run.folder.eval / "scores.json").read_text())["metrics"]["candidate"]["exact_match"]
    scores = regraft("export", run.folder.root, "--format=gguf", "--out=out")["scores"]
    assert (scores, own > 0.9) == (
        {"rows": 36, "same_answers": 36, "model": {"exact_match": own}, "file": {"exact_match": own}},
        True,
    )
    expected = regraft("predict", run.folder.root, "item 100 b")["predictions"][0]["prediction"]
    with llama_server("out/tiny.gguf") as post:
        reply = post("v1/chat/completions", messages=user("item 100 b"), max_tokens=20)
    assert reply["choices"][0]["message"]["content"].strip() == expected == "green"
    if system:
        with serving(run.folder.root, "--engine=llama.cpp") as server:
            ours = server.ask("item 100 b")
            assert (said(ours), ours.choices[0].finish_reason) == (expected, "stop")
            assert reply["usage"].items() >= ours.usage.model_dump(exclude_none=True).items()
            assert server.ask("item 100 b", max_tokens=1).choices[0].finish_reason == "length"
    else:
        scores = regraft("export", run.folder.root, "--format=gguf", "--quantize=Q4_K_M", "--out=out")["scores"]
        assert (
            gguf.GGUFReader("out/tiny.gguf").fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
        )
        assert (scores["rows"], scores["model"]) == (36, {"exact_match": own})


def test_quantised_weights_stay_near_and_an_adapter_is_merged_first(plan, train, regraft, monkeypatch):
    monkeypatch.setenv("PATH", "")
    ensure_merged(run := train(plan()))
    regraft("export", run.folder.adapter, "--format=gguf", "--quantize=q8_0", "--out=out")
    assert {path.name for path in Path("out").iterdir()} == {"tiny.gguf", "Modelfile", "export.json", "manifest.json"}
    (found,) = (one for one in gguf.GGUFReader("out/tiny.gguf").tensors if one.name == "blk.1.ffn_down.weight")
    expected = load_own_class(run.folder.merged).model.layers[1].mlp.down_proj.weight.detach()
    assert found.tensor_type == gguf.GGMLQuantizationType.Q8_0
    torch.testing.assert_close(
        torch.tensor(gguf.dequantize(found.data, found.tensor_type)), expected, atol=2e-3, rtol=0
    )


def test_what_regraft_cannot_write_is_refused_by_name_or_given_to_the_converter(
    regraft, base, encoder, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    other, odd = save_base(tmp_path / "other", "gpt2"), byte_tokenizer()
    odd.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    for words, message in [
        ([other], "the architecture 'gpt2'"),
        ([save_base(tmp_path / "odd", tokenizer=odd)], "how this tokenizer cuts a text"),
        ([save_base(tmp_path / "gemma", "gemma2")], "a Gemma whose attention differs"),
        ([encoder], "is for language models"),
        ([base, "--quantize=q4_k_m"], "needs llama-quantize"),
        ([base, "--quantize=int4"], "Choose from"),
        ([base, "--adapter"], "Remove one"),
    ]:
        assert message in regraft("export", *words, "--format=gguf", "--out=out", status=2)
    assert not Path("out").exists()
    Path("convert_hf_to_gguf.py").write_text(
        "import os, sys\nprint(*os.listdir(sys.argv[1]), *sys.argv[4:], file=open(sys.argv[3], 'w'))"
    )
    monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path))
    regraft("export", other, "--format=gguf", "--quantize=q8_0", "--out=out")
    assert {"model.safetensors", "chat_template.jinja", "--outtype", "q8_0"} <= {
        *Path("out/model.gguf").read_text().split()
    }
    assert Path("out/Modelfile").read_text().startswith("FROM ./model.gguf")


def test_a_modelfile_has_the_templates_words_as_go_strings():
    tokenizer = byte_tokenizer('<s>{{ messages[-1].content }} """ {{ "{{ .System }}" }}\n:')
    assert modelfile("a.gguf", tokenizer, "<s>", ["</s>", '"']).splitlines() == [
        "FROM ./a.gguf",
        'TEMPLATE """{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ .Content }}'
        '{{ " \\x22\\x22\\x22 {{ .System }}\\n:" }}{{ end }}{{ end }}"""',
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        'PARAMETER stop "</s>"',
    ]
