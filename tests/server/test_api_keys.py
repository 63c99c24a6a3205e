"""`--api-key` takes several keys, leaves MODEL alone, and no error shows a key."""

import pytest

from minidsv4 import cli
from minidsv4.server.options import ServerOptions


@pytest.mark.parametrize(
    ("line", "model", "keys"),
    [
        ("--api-key a b", None, ["a", "b"]),
        ("--api-key k org/model", "org/model", ["k"]),
        ("--api-key a b . --port 1", ".", ["a", "b"]),
        ("--api-key k minidsv4-stories", "minidsv4-stories", ["k"]),
        ("--api-key a/b", None, ["a/b"]),
        ("--api-key=k name", "name", ["k"]),
        ("org/model --api-key a b/c", "org/model", ["a", "b/c"]),
        ("--api-key old org/model --api-key new", "org/model", ["new"]),
        ("org/model", "org/model", ["from environment"]),
    ],
)
def test_keys_and_model_are_told_apart(line, model, keys, monkeypatch):
    monkeypatch.setenv("MINIDSV4_API_KEY", "from environment")
    settings = cli.read_settings(cli.parse_arguments(["serve", *line.split()]))
    assert (settings.get("model"), cli.validate(settings, ServerOptions).api_key) == (model, keys)


@pytest.mark.parametrize(
    "line",
    [
        "serve org/model --api-key=secret1 secret2",
        "serve --api-key secret1 -secret2",
        "serve --api-key secret1 /secret2+=",
        "serve org/model --apikey secret1",
        "serve /nowhere --api_key secret1",
        "serve --a=secret1",
        "serve --api-key secret1 -tp 0",
        "serve --api-key k /secret2 --kv-cache-dtype fp8",
        "--api-key secret1 serve",
        "plan --api-key=secret1",
        "chat --api-key secret1 secret2",
        "chat --api-key secret1\nsecret2",
    ],
)
def test_no_error_shows_a_key(line, capsys):
    with pytest.raises(SystemExit) as ending:
        cli.main(line.split(" "))
    shown = capsys.readouterr().err + str(ending.value)
    assert "error" in shown
    assert "secret" not in shown


@pytest.mark.parametrize(
    "content",
    [
        "api-key: 'secret",
        "api-key: *secret",
        "api-key:secret",
        "{api-key:secret}",
        "apikey: secret",
        "api-key: {secret: 1}",
        "api-key: [secret, '']",
        "api-key: secret\n  port: 1",
        "api-key: secret\nport: many",
        "api-key: secret\0",
        "api-key: []",
        "api-key:",
    ],
)
def test_no_error_shows_a_key_from_a_config_file(content, tmp_path, capsys):
    path = tmp_path / "flags.yaml"
    path.write_text(content)
    with pytest.raises(SystemExit) as ending:
        cli.main(["serve", "--config", str(path)])
    shown = (capsys.readouterr().err + str(ending.value)).replace(str(path), "")
    assert "error" in shown
    assert "secret" not in shown
