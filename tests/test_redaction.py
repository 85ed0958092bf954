import pytest

from regraft import InputError
from regraft.redaction import holds_secret, redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET https://me:hunter2@host/a.csv failed", "GET https://***@host/a.csv failed"),
        ("postgresql://me:p@ss@host/db", "postgresql://***@host/db"),
        ("https://host/a.csv?X-Amz-Signature=abc&v=2", "https://host/a.csv?X-Amz-Signature=***&v=***"),
        ("s3://id:abc/def@bucket/a.csv", "s3://***@bucket/a.csv"),
        ("http://host:80/a@b.csv", "http://host:80/a@b.csv"),
        ("https://host/a.csv?bare https://host/a.csv#token=abc", "https://host/a.csv?*** https://host/a.csv#token=***"),
        ("--model.token=hf_" + "a" * 34, "--model.token=***"),
        ("bearer correct-horse", "bearer ${STORE_API_KEY}"),
        ("https://me:${PASSWORD}@host/a.csv?sig=${SIG}", "https://me:${PASSWORD}@host/a.csv?sig=${SIG}"),
        ("hf://datasets/org/name@main/part-?.csv", "hf://datasets/org/name@main/part-?.csv"),
    ],
)
def test_secrets_go_and_the_rest_stays(text, expected, monkeypatch):
    monkeypatch.setenv("STORE_API_KEY", "correct-horse")
    assert redact(text) == expected
    assert str(InputError(text)) == expected


@pytest.mark.parametrize("password", ["two words", "1234/5678", "at@home", "a b/c?d"])
def test_a_databases_password_is_hidden_whatever_it_holds(password):
    url = f"postgresql+psycopg://me:{password}@db:5432/shop"
    assert (
        redact(f"cannot connect to {url}: refused")
        == "cannot connect to postgresql+psycopg://***@db:5432/shop: refused"
    )
    assert holds_secret(url)
