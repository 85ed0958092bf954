"""Finding, pinning and refusing base models."""

import json
import shutil

import pytest
import transformers

from regraft import InputError
from regraft.config.schema.training import ModelConfig
from regraft.errors import TransientError
from regraft.models.base import describe_base, fetch_weights
from regraft.models.loading import load_model

from servers import COMMIT, free_port, serve_hub


def test_a_hub_model_is_pinned_and_its_weights_are_fetched_only_when_asked_for(base, use_hub):
    with serve_hub("org/tiny", base) as url:
        use_hub(url)
        found = describe_base(ModelConfig(base="org/tiny"))
        assert (found.pin.revision, found.shape.hidden_size) == (COMMIT, 32)
        assert not (found.folder / "model.safetensors").exists()
        fetch_weights(found)
        assert (found.folder / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
        for wrong in ("org/other", "~nobody-here/model"):
            with pytest.raises(InputError, match=f"'{wrong}' is neither a folder nor a model"):
                describe_base(ModelConfig(base=wrong))


def test_a_gated_model_needs_hf_token(base, use_hub, monkeypatch):
    with serve_hub("org/tiny", base, token="let-me-in") as url:
        use_hub(url)
        with pytest.raises(InputError, match=r"gated.*HF_TOKEN"):
            describe_base(ModelConfig(base="org/tiny"))
        monkeypatch.setenv("HF_TOKEN", "let-me-in")
        assert describe_base(ModelConfig(base="org/tiny")).pin.on_hub


def test_without_the_hub_a_cached_model_is_used_and_the_user_is_told(base, use_hub, caplog):
    with serve_hub("org/tiny", base) as url:
        use_hub(url)
        online = describe_base(ModelConfig(base="org/tiny"))
        fetch_weights(online)
    use_hub(f"http://127.0.0.1:{free_port()}")
    assert describe_base(ModelConfig(base="org/tiny")) == online
    fetch_weights(online)
    assert "cached revision" in caplog.text
    with pytest.raises(TransientError, match=r"Cannot fetch org/other"):
        describe_base(ModelConfig(base="org/other"))


def test_a_models_own_code_runs_only_when_asked_for(base, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = shutil.copytree(base, tmp_path / "custom"), tmp_path / "ran"
    (folder / "custom.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "custom.OwnConfig", "AutoModelForCausalLM": "custom.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | own))
    with pytest.raises(InputError, match=r"model.trust_remote_code: true"):
        describe_base(ModelConfig(base=str(folder)))
    assert not witness.exists()
    trusted = describe_base(ModelConfig(base=str(folder), trust_remote_code=True))
    assert type(load_model(trusted.folder, "fp32", trust_remote_code=True)).__name__ == "OwnModel"


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("config.json", "no config.json"), ("*.safetensors", "has no weights"), ("tokenizer*", "tokenizer")],
)
def test_an_incomplete_folder_is_named(plan, base, tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        plan(model__base=shutil.copytree(base, tmp_path / "partial", ignore=shutil.ignore_patterns(pattern)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("generation_config.json", '{"eos'),
        ("tokenizer.json", "{}"),
        ("config.json", '{"model_type": "llama", "hidden_size": "x"}'),
    ],
)
def test_a_damaged_file_of_the_base_is_the_users_to_mend(plan, base, tmp_path, name, content):
    folder = shutil.copytree(base, tmp_path / "damaged")
    (folder / name).write_text(content)
    with pytest.raises(InputError, match="damaged"):
        plan(model__base=folder)


def test_an_encoder_or_a_headless_model_is_refused(base, tmp_path):
    config = transformers.BertConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1, vocab_size=9)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="not a causal language model"):
        describe_base(ModelConfig(base=str(tmp_path / "bert")))
    transformers.AutoModel.from_pretrained(base).save_pretrained(tmp_path / "headless")
    with pytest.raises(InputError, match=r"no weights for lm_head.weight"):
        load_model(tmp_path / "headless", "fp32")
