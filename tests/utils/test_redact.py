import pytest

from fleettrain.utils.log import say
from fleettrain.utils.redact import HIDDEN, redact, redact_arguments


@pytest.mark.parametrize(
    "text",
    [
        "s3://hush:{0}@bucket/runs",
        "cannot read s3://hush:a/{0}+b@bucket/a.csv: denied",
        "simplecache::ftp://me:p@{0}@host/a",
        "https://{0}@example.com/a.git",
        "https://a.example/b?X-Amz-Credential={0}&X-Amz-Signature={0}&part=1",
        "https://a.example/b?sv=1&sig={0}",
        "https://a.example/b?AWSAccessKeyId={0}&access_token={0}",
        "export AWS_SECRET_ACCESS_KEY='two {0}'; PGPASSWORD={0} WANDB_API_KEY={0}",
        "train.py --hf-token {0} --api_key={0} --data=https://a.example/b?token={0}",
        "{{'FLEETTRAIN_TOKEN': '{0}', 'key': '{0}'}}",
    ],
)
def test_a_secret_is_hidden(text, capsys):
    say(text.format("hush"))
    shown = capsys.readouterr().err
    assert "hush" not in shown and HIDDEN in shown
    assert redact(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "hdfs://name:9000/user/a@b.csv abfs://container@account/a s3://bucket/a?versionId=3",
        "--tokenizer bert --max_tokens 5 --pad_token x --label_key y --token_file a --secret --b",
        "unknown key 'lr'. Set FLEETTRAIN_TOKEN to the same secret",
        'export HF_TOKEN=$(cat file) A_TOKEN="$OTHER" PWD=/home',
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_value_is_hidden_by_its_name():
    assert (redact("a b", "DB_PASSWORD"), redact(0.1, "lr")) == (HIDDEN, "0.1")
    given = ["a.py", "--password", "a b=", "--token=c d", "--to", "s3://e:f@g", "db.secret=h"]
    shown = f"a.py --password {HIDDEN} --token={HIDDEN} --to s3://{HIDDEN}@g db.secret={HIDDEN}"
    assert redact_arguments(given) == shown.split()
